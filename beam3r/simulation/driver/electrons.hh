// Condensed-history electron transport on Geant4's stopping powers and transport cross sections.
// Steps are as coarse as the reference physics list's, because they shape its penumbra.
#pragma once
#include <G4Electron.hh>
#include <G4UrbanMscModel.hh>

#include "photons.hh"

class Electrons {
 public:
  Electrons(Phantom& phantom, const Photons& photons, double fieldTesla)
      : phantom(phantom), photons(photons), bend(fieldTesla * tesla * c_light) {
    for (size_t c = 0; c < phantom.compositions.size(); c++) media.push_back(tabulate(c));
  }

  void transport(Flight flight, int charge) const {
    auto& [p, d, energy] = flight;
    double toKnockOn = exponential(), scatterLimit = DBL_MAX;
    long voxel = phantom.voxelAt(p);
    for (bool onFace = false; voxel >= 0;) {
      auto [composition, density] = phantom.tissue(voxel);
      auto& medium = media[composition];
      auto [massRange, massFreePath, knockOnRate, radiated] = medium.byEnergy(energy);
      double range = massRange / density, freePath = massFreePath / density;
      if (energy < 10 * keV || (!onFace && range < phantom.toNearestFace(p))) break;

      // Direction is lost at a rate that grows as the range runs out: depth = reach (1 - (1 - path / range)^power).
      double power = 1 + range / freePath, reach = range / power;
      if (onFace) scatterLimit = 0.2 * std::max(range, freePath);
      double path = range < mm ? range : 0.8 * range + 0.2 * mm * (2 - mm / range);
      double knockOnPath = toKnockOn / (knockOnRate * density + 1e-12);
      path = std::min({path, scatterLimit, knockOnPath});
      double length = reach * (1 - std::pow(float(std::max(1 - path / range, 0.)), float(power)));

      double curvature = -charge * bend / std::sqrt(energy * (energy + 2 * electron_mass_c2));
      double toFace = phantom.toNextVoxel(p, d), arcLimit = 0.6 / (std::abs(curvature) + 1e-12);
      double lead = curvature * std::min({length, toFace, arcLimit}) / 2;  // a chord points half-way round its arc
      turn(d, lead);
      toFace = phantom.toNextVoxel(p, d);
      double allowed = std::min(toFace, arcLimit);
      onFace = toFace <= std::min(length, arcLimit);
      if (allowed < length) {
        length = allowed;
        path = -range * std::expm1(std::log1p(-length / reach) / power);
      }
      p += length * d;
      turn(d, curvature * length - lead);

      double left = std::min(energy, path < range ? medium.energyAt(massRange - path * density)[0] : 0);
      if (path < 0.02 * range) left = energy - path * density * medium.stopping(energy)[0];
      phantom.score(voxel, (energy - left) * (1 - radiated));
      if (uniform() * 20 * keV < (energy - left) * radiated) radiate(flight, (energy - left) * radiated);
      energy = left;
      voxel = phantom.voxelAt(p);
      if (energy <= 0 || voxel < 0) break;

      auto side = sideways(d);
      if (!onFace) p += std::min(0.73 * std::sqrt(std::max(path * path - length * length, 0.)),
                                 0.99 * phantom.toNearestFace(p)) * side;
      d = deflect(d, scatteringCosine(std::pow(float(1 - path / range), float(power - 1))), side);
      toKnockOn -= path * knockOnRate * density;
      if (path >= knockOnPath) knockOn(flight, medium.cut), toKnockOn = exponential();
    }
    if (voxel < 0) return;
    phantom.score(voxel, energy);
    if (charge > 0) {
      auto axis = deflect(d, 2 * uniform() - 1);
      for (int sign : {1, -1}) photons.transport({p, sign * axis, electron_mass_c2});
    }
  }

 private:
  struct Medium {
    double cut;
    Curves<4> byEnergy;  // at unit density: range, transport free path, knock-on rate; and the share radiated
    Curves<1> stopping, energyAt;
  };
  static constexpr double kTop = 6.5 * MeV;

  Medium tabulate(int composition) const {
    G4EmCalculator calculator;
    static auto scattering = new G4UrbanMscModel;
    auto material = phantom.compositions[composition];
    auto electron = G4Electron::Electron();
    double density = phantom.nominalDensity(composition);
    Medium medium{density < 0.5 ? 80 * keV : 280 * keV};
    auto radiative = [&](double e) { return calculator.ComputeDEDX(e, electron, "eBrem", material) / density; };
    medium.stopping = Curves<1>(kTop, [&](double e) {
      e = std::max(e, keV);
      return std::array{calculator.ComputeDEDX(e, electron, "eIoni", material, medium.cut) / density + radiative(e)};
    });
    double range = 0, previous = 0;
    medium.byEnergy = Curves<4>(kTop, [&](double e) {
      range += (e - previous) / medium.stopping((e + previous) / 2)[0];
      previous = e;
      e = std::max(e, keV);
      return std::array{
          range, density / scattering->CrossSectionPerVolume(material, electron, e),
          calculator.ComputeCrossSectionPerVolume(e, electron, "eIoni", material, medium.cut) / density,
          radiative(e) / medium.stopping(e)[0]};
    });
    medium.energyAt = Curves<1>(range, [&](double wanted) {
      double low = 0, high = kTop;
      for (int i = 0; i < 30; i++) (medium.byEnergy((low + high) / 2)[0] < wanted ? low : high) = (low + high) / 2;
      return std::array{low};
    });
    return medium;
  }

  static void turn(G4ThreeVector& d, double angle) {  // about z; a Cayley rotation, true to third order
    double t = angle / 2 * (1 + angle * angle / 12), cosine = (1 - t * t) / (1 + t * t), sine = 2 * t / (1 + t * t);
    d.set(cosine * d.x() - sine * d.y(), sine * d.x() + cosine * d.y(), d.z());
  }

  // A diffusive core and a single-scattering tail, both with the given mean cosine.
  static double scatteringCosine(double mean) {
    if (mean < 0.02) return 2 * uniform() - 1;
    if (mean > 1 - 1e-7) return 1;
    if (uniform() < 0.3) {  // Henyey-Greenstein
      double ratio = (1 - mean * mean) / (1 - mean + 2 * mean * uniform());
      return (1 + mean * mean - ratio * ratio) / (2 * mean);
    }
    double square = mean * mean;  // von Mises-Fisher, with Jedynak's inverse of the Langevin function
    double focus = mean * (3 - 2.6 * mean + 0.7 * square) / ((1 - mean) * (1 + 0.1 * mean)), u = uniform();
    return 1 + std::log(float(u + (1 - u) * (focus < 8 ? std::exp(float(-2 * focus)) : 0))) / focus;
  }

  void knockOn(Flight& flight, double cut) const {  // Moller scattering
    double energy = flight.energy, lowest = cut / energy, gamma = 1 + energy / electron_mass_c2, share;
    if (lowest >= 0.5) return;
    double exchange = (2 * gamma - 1) / (gamma * gamma), odds;
    do {
      share = 1 / (2 + uniform() * (1 / lowest - 2));
      odds = share / (1 - share);
    } while (2.25 * uniform() > 1 + odds * odds + (1 - exchange) * share * share - exchange * odds);
    auto cosine = [&](double part) {
      return std::sqrt(part * (energy + 2 * electron_mass_c2) / (part * energy + 2 * electron_mass_c2));
    };
    auto side = sideways(flight.d);
    transport({flight.p, deflect(flight.d, cosine(share), side), share * energy}, -1);
    flight.d = deflect(flight.d, cosine(1 - share), -side);
    flight.energy *= 1 - share;
  }

  // Called with probability meanLoss / 20 keV. The energy spectrum falls linearly to the electron's energy.
  void radiate(const Flight& flight, double meanLoss) const {
    double energy = std::max(flight.energy * (1 - std::sqrt(uniform())), 20 * keV);
    if (uniform() * energy < std::max(meanLoss, 20 * keV)) photons.transport({flight.p, flight.d, energy});
  }

  Phantom& phantom;
  const Photons& photons;
  double bend;
  std::vector<Medium> media;
};
