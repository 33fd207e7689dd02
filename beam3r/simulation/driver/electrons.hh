// Condensed-history electron and positron transport on Geant4's stopping powers and transport cross sections.
// Steps are as coarse as the reference physics list's, because they shape its penumbra.
#pragma once
#include <map>

#include "electron_collisions.hh"
#include "electron_medium.hh"

class Electrons {
 public:
  Electrons(Phantom& phantom, const Photons& photons, double fieldTesla)
      : phantom(phantom), photons(photons), bend(fieldTesla * tesla * c_light) {
    // The stopping power per gram falls with density, so one composition needs several media.
    std::map<std::pair<int, int>, std::vector<size_t>> alike;
    for (size_t t = 0; t < phantom.tissues.size(); t++) {
      auto [composition, density] = phantom.tissues[t];
      alike[{composition, std::floor(std::log(density) / kDensityBin)}].push_back(t);
    }
    mediumOf.resize(phantom.tissues.size());
    for (auto& [key, tissues] : alike) {
      auto material = phantom.newMaterial(phantom.tissues[tissues[tissues.size() / 2]]);
      for (size_t t : tissues) mediumOf[t] = media.size();
      media.push_back({ElectronMedium(material, G4Electron::Electron(), bremsstrahlung),
                       ElectronMedium(material, G4Positron::Positron(), bremsstrahlung)});
    }
  }

  void transport(Flight flight, int charge) const {
    auto& [p, d, energy] = flight;
    double toCollision = exponential(), scatterLimit = DBL_MAX;
    long voxel = phantom.voxelAt(p);
    for (bool onFace = false; voxel >= 0;) {
      double density = phantom.tissue(voxel).density;
      auto& medium = media[mediumOf[phantom.tissueAt[voxel]]][charge > 0];
      auto [massRange, massFreePath, collisionRate, stopping] = medium.byEnergy(energy);
      double range = massRange / density, freePath = massFreePath / density;
      if (energy < 10 * keV || (!onFace && range < phantom.toNearestFace(p))) break;

      // Direction is lost at a rate that grows as the range runs out: depth = reach (1 - (1 - path / range)^power).
      double power = 1 + range / freePath, reach = range / power;
      if (onFace) scatterLimit = 0.2 * std::max(range, freePath);
      double path = range < mm ? range : 0.8 * range + 0.2 * mm * (2 - mm / range);
      double collisionPath = toCollision / (collisionRate * density + 1e-12);
      path = std::min({path, scatterLimit, collisionPath});
      double length = reach * oneLessPower(path / range, power);

      double toFace = phantom.toNextVoxel(p, d), arcLimit = DBL_MAX, curvature = 0, lead = 0;
      if (bend != 0) {
        curvature = -charge * bend / std::sqrt(energy * (energy + 2 * electron_mass_c2));
        arcLimit = 0.6 / std::abs(curvature);
        lead = curvature * std::min({length, toFace, arcLimit}) / 2;  // a chord points half-way round its arc
        turn(d, lead);
        toFace = phantom.toNextVoxel(p, d);
      }
      double allowed = std::min(toFace, arcLimit);
      onFace = toFace <= std::min(length, arcLimit);
      if (allowed < length) {
        length = allowed;
        path = range * oneLessPower(length / reach, 1 / power);
      }
      p += length * d;
      if (bend != 0) turn(d, curvature * length - lead);

      double left = path < 0.02 * range ? energy - path * density * stopping
                    : path < range      ? std::min(energy, medium.energyAt(massRange - path * density)[0])
                                        : 0;
      phantom.score(voxel, energy - left);
      double before = std::exchange(energy, left);
      voxel = phantom.voxelAt(p);
      if (energy <= 0 || voxel < 0) break;

      auto side = sideways(d);
      if (!onFace) p += std::min(0.73 * std::sqrt(std::max(path * path - length * length, 0.)),
                                 0.99 * phantom.toNearestFace(p)) * side;
      // What is left of the direction is the slope of that depth.
      double meanCosine = std::min((1 - length / reach) / (1 - path / range), 1 - 1e-12);
      d = deflect(d, medium.scattering.cosine(path * density, before, energy, meanCosine), side);
      toCollision -= path * collisionRate * density;
      if (path < collisionPath) continue;
      toCollision = exponential();
      if (!collide(flight, charge, medium, collisionRate)) return;
    }
    if (voxel < 0) return;
    phantom.score(voxel, energy);
    if (charge > 0) {
      auto axis = deflect(d, 2 * uniform() - 1);
      for (int sign : {1, -1}) photons.transport({p, sign * axis, electron_mass_c2});
    }
  }

  // One line for each table, in the order that simulation/gpu/tables.py reads them.
  void write(std::ostream& out) const {
    for (auto index : mediumOf) out << index << ' ';
    out << '\n';
    bremsstrahlung.write(out);
    for (auto& pair : media)
      for (auto& medium : pair) {
        out << medium.cut << ' ';
        medium.scattering.write(out);
        medium.byEnergy.write(out), medium.collisions.write(out), medium.energyAt.write(out);
      }
  }

 private:
  static constexpr double kDensityBin = 0.1;  // in the logarithm

  // False if the particle is gone. Nothing happens for the share of `drawnRate` that it lost while it slowed.
  bool collide(Flight& flight, int charge, const ElectronMedium& medium, double drawnRate) const {
    auto [knockOnRate, radiationRate, annihilationRate] = medium.collisions(flight.energy);
    double pick = uniform() * std::max(drawnRate, knockOnRate + radiationRate + annihilationRate);
    if (pick < knockOnRate) {
      if (auto electron = knockOn(flight, charge, medium.cut)) transport(*electron, -1);
    } else if (pick < knockOnRate + radiationRate) {
      if (flight.energy > Bremsstrahlung::kSoftest) photons.transport(bremsstrahlung.emit(flight));
    } else if (pick < knockOnRate + radiationRate + annihilationRate) {
      for (auto& photon : annihilateInFlight(flight)) photons.transport(photon);
      return false;
    }
    return true;
  }

  static double oneLessPower(double x, double power) {  // 1 - (1 - x)^power, precise for small x too
    if (x * (1 + power) > 0.1) return 1 - std::pow(float(std::max(1 - x, 0.)), float(power));
    return power * x * (1 + (1 - power) * x / 2 * (1 + (2 - power) * x * (1. / 3) * (1 + (3 - power) * x / 4)));
  }

  static void turn(G4ThreeVector& d, double angle) {  // about z; a Cayley rotation, true to third order
    double t = angle / 2 * (1 + angle * angle / 12), cosine = (1 - t * t) / (1 + t * t), sine = 2 * t / (1 + t * t);
    d.set(cosine * d.x() - sine * d.y(), sine * d.x() + cosine * d.y(), d.z());
  }

  Phantom& phantom;
  const Photons& photons;
  double bend;
  Bremsstrahlung bremsstrahlung{phantom.compositions[phantom.compositions.size() / 2]};
  std::vector<std::array<ElectronMedium, 2>> media;  // for electrons and positrons
  std::vector<uint16_t> mediumOf;                    // each tissue
};
