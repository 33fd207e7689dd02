// What lies between the source and the image, on Geant4's data for G4_AIR and G4_WATER.
// Both transports start behind it. A particle that interacts there is lost, and so is all that it sets free.
#pragma once
#include <G4Neutron.hh>
#include <optional>

#include "photons.hh"
#include "slowing.hh"

struct Upstream {
  bool air;
  double airBeforeSource;  // photons only
  double airScatterShare;  // protons only: of the variance that the air adds
  double waterThickness;   // protons only: if not zero, it slows them in the air's place

  // Geant4 loads its data for the materials that exist when it starts.
  const G4Material* airMaterial = air ? G4NistManager::Instance()->FindOrBuildMaterial("G4_AIR") : nullptr;
  const G4Material* waterMaterial =
      waterThickness ? G4NistManager::Instance()->FindOrBuildMaterial("G4_WATER") : nullptr;
};

class PhotonApproach {
 public:
  PhotonApproach(const Phantom& phantom, const Upstream& upstream) : phantom(phantom), upstream(upstream) {
    if (upstream.air) inAir = Photons::attenuation(upstream.airMaterial);
  }

  bool arrives(const Flight& photon) const {
    if (!upstream.air) return true;
    double length = upstream.airBeforeSource + phantom.toGrid(photon.p, photon.d);
    return exponential() > length * density * inAir[Photons::bin(photon.energy)].back();
  }

 private:
  const Phantom& phantom;
  Upstream upstream;
  double density = upstream.air ? upstream.airMaterial->GetDensity() / (g / cm3) : 0;
  std::vector<Photons::Cumulative> inAir;
};

class ProtonApproach {
 public:
  ProtonApproach(const Phantom& phantom, const Upstream& upstream) : phantom(phantom), upstream(upstream) {
    Collisions protons{G4Proton::Proton()}, neutrons{G4Neutron::Neutron()};
    if (upstream.waterThickness) water.emplace(upstream.waterMaterial, kCoulomb, 0, protons, neutrons);
    if (!upstream.air) return;
    air.emplace(upstream.airMaterial, kCoulomb, 0, protons, neutrons);
    // Geant4 turns a proton only at the end of each step, from one knock-on electron to the next. Even steps of twice
    // that mean length give the same lag.
    airStep = Curves<1>(Collisions::kTop, Collisions::kSteps, [&](double energy) {
      return std::array{2 / G4EmCalculator().ComputeCrossSectionPerVolume(
                            std::max(energy, 10 * MeV), G4Proton::Proton(), "hIoni", upstream.airMaterial, kAirCut)};
    });
  }

  // Leaves the proton as it is just before the image.
  bool arrives(Flight& proton) const {
    return (!air || crossAir(proton)) && (!water || slow(proton.energy, *water, upstream.waterThickness));
  }

 private:
  static constexpr Coulomb kCoulomb{0.01 * MeV * MeV, geant4Screening};  // some six kicks in a metre of air
  static constexpr double kAirCut = 990 * eV;  // Geant4's lowest

  bool crossAir(Flight& proton) const {
    auto& [p, d, energy] = proton;
    double density = upstream.airMaterial->GetDensity() / (g / cm3), toKick = exponential();
    for (double left; (left = phantom.toGrid(p, d) - Phantom::kNudge) > Phantom::kNudge;) {
      if (phantom.isBehind(p, d)) return false;
      double length = std::min(left, airStep(energy)[0]), thickness = length * density;
      p += length * d;
      auto [softVariance, kickRate, straggling, protonRate, neutronRate] = air->rates(energy);
      auto scattered = d;
      Slowing::diffuse(scattered, std::sqrt(thickness * softVariance));
      for (toKick -= thickness * kickRate; toKick < 0; toKick += exponential()) air->kick(scattered, energy);
      d = (d + std::sqrt(upstream.airScatterShare) * (scattered - d)).unit();
      if (!water && !slow(energy, *air, thickness)) return false;
    }
    return true;
  }

  // False if the proton stops or meets a nucleus. The thickness is in mm at unit density; a negative one adds range.
  static bool slow(double& energy, const Slowing& medium, double thickness) {
    while (thickness != 0 && energy > MeV) {
      double stopping = medium.stopping(energy)[0], longest = 0.05 * energy / stopping;
      double step = std::clamp(thickness, -longest, longest), middle = energy - stopping * step / 2;
      auto [softVariance, kickRate, straggling, protonRate, neutronRate] = medium.rates(middle);
      if (uniform() < step * protonRate) return false;
      energy -= step * medium.stopping(middle)[0] + std::sqrt(std::max(step, 0.) * straggling) * gaussian();
      thickness -= step;
    }
    return energy > MeV;
  }

  const Phantom& phantom;
  Upstream upstream;
  std::optional<Slowing> air, water;
  Curves<1> airStep;
};
