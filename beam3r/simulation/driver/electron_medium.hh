// Geant4's data for electrons or positrons in one material. Lengths are in mm at unit density.
#pragma once
#include <G4Electron.hh>
#include <G4Positron.hh>
#include <G4RToEConvForElectron.hh>
#include <G4UrbanMscModel.hh>

#include "electron_collisions.hh"
#include "electron_scattering.hh"

struct ElectronMedium {
  double cut;                   // softer knock-on electrons are part of the stopping power
  Curves<4, float> byEnergy;    // range, transport free path, rate of all collisions, stopping power
  Curves<3, float> collisions;  // rates of knock-on, bremsstrahlung and annihilation
  Curves<1, float> energyAt;    // each range
  MultipleScattering scattering;

  ElectronMedium(const G4Material* material, const G4ParticleDefinition* kind, const Bremsstrahlung& spectrum)
      : scattering(material, kind == G4Positron::Positron()) {
    static auto urban = new G4UrbanMscModel;
    static auto cuts = new G4RToEConvForElectron;
    G4EmCalculator calculator;
    double density = material->GetDensity() / (g / cm3), softest = Bremsstrahlung::kSoftest;
    cut = cuts->Convert(kProductionCut, material);
    auto loss = [&](const char* process, double e, double below) {
      return calculator.ComputeDEDX(std::max(e, keV), kind, process, material, below) / density;
    };
    auto rate = [&](const char* process, double e, double above) {
      return calculator.ComputeCrossSectionPerVolume(std::max(e, keV), kind, process, material, above) / density;
    };
    // The soft loss, and the rate at which `spectrum` carries off the rest of the radiative stopping power.
    Curves<2> radiated(Photons::kTop, kSmoothSteps, [&](double e) {
      double soft = loss("eBrem", e, softest);
      return std::array{soft, e > softest ? (loss("eBrem", e, e) - soft) / spectrum.meanEnergy(e) : 0};
    });
    Curves<1> stopping(Photons::kTop, kSteps, [&](double e) {
      return std::array{loss("eIoni", e, cut) + radiated(e)[0]};
    });
    collisions = Curves<3, float>(Photons::kTop, kSteps, [&](double e) {
      double annihilation = kind == G4Positron::Positron() ? rate("annihil", e, 0) : 0;
      return std::array{rate("eIoni", e, cut), radiated(e)[1], annihilation};
    });
    double range = 0, previous = 0;
    byEnergy = Curves<4, float>(Photons::kTop, kSteps, [&](double e) {
      range += (e - previous) / stopping((e + previous) / 2)[0];
      previous = e;
      auto [knockOn, radiation, annihilation] = collisions(e);
      return std::array{range, density / urban->CrossSectionPerVolume(material, kind, std::max(e, keV)),
                        knockOn + radiation + annihilation, stopping(e)[0]};
    });
    energyAt = Curves<1, float>(range, kSteps, [&](double wanted) {
      double low = 0, high = Photons::kTop;
      for (int i = 0; i < 30; i++) (byEnergy((low + high) / 2)[0] < wanted ? low : high) = (low + high) / 2;
      return std::array{low};
    });
  }

  static constexpr int kSteps = 350, kSmoothSteps = 50;
  static constexpr double kProductionCut = 0.7 * mm;  // the physics list's
};
