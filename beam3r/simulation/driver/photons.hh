// Photon transport by Woodcock tracking on Geant4's cross sections. Charged particles are handed on.
#pragma once
#include <G4EmCalculator.hh>
#include <G4Gamma.hh>
#include <functional>

#include "phantom.hh"
#include "sampling.hh"

struct Flight {
  G4ThreeVector p, d;
  double energy;
};

class Photons {
 public:
  std::function<void(const Flight&, int charge)> release;

  static constexpr double kTop = 20 * MeV;
  using Cumulative = std::array<float, 3>;  // Compton, then with photoelectric, then with pair

  static int bin(double energy) { return std::clamp(int(std::log(energy / kLowest) * kBinsPerLog), 0, kBins - 1); }

  // Per mm at unit density, in each bin.
  static std::vector<Cumulative> attenuation(const G4Material* material) {
    G4EmCalculator calculator;
    std::vector<Cumulative> table(kBins);
    for (int b = 0; b < kBins; b++) {
      double energy = kLowest * std::exp((b + .5) / kBinsPerLog), sum = 0;
      int slot = 0;
      for (auto process : {"compt", "phot", "conv"}) {
        sum += calculator.ComputeCrossSectionPerVolume(energy, G4Gamma::Gamma(), process, material);
        table[b][slot++] = sum / (material->GetDensity() / (g / cm3));
      }
    }
    return table;
  }

  explicit Photons(Phantom& phantom)
      : phantom(phantom), compositions(phantom.compositions.size()), perDensity(kBins * compositions), majorant(kBins) {
    for (size_t c = 0; c < compositions; c++) {
      auto table = attenuation(phantom.compositions[c]);
      for (int b = 0; b < kBins; b++) perDensity[b * compositions + c] = table[b];
    }
    for (auto& tissue : phantom.tissues)
      for (int b = 0; b < kBins; b++)
        majorant[b] = std::max(majorant[b], perDensity[b * compositions + tissue.composition][2] * tissue.density);
  }

  void transport(Flight photon) const {
    auto& [p, d, energy] = photon;
    for (int b = bin(energy);;) {
      p += exponential() / majorant[b] * d;
      long voxel = phantom.voxelAt(p);
      if (voxel < 0) return;
      double draw = uniform() * majorant[b];
      auto& densest = phantom.densestNear(p);  // 5 % allows for lighter tissue that attenuates more per gram
      if (draw >= 1.05 * densest.density * perDensity[b * compositions + densest.composition][2]) continue;
      auto& tissue = phantom.tissue(voxel);
      auto& cumulative = perDensity[b * compositions + tissue.composition];
      double pick = draw / tissue.density;
      if (pick >= cumulative[2]) continue;
      auto electron = [&](G4ThreeVector direction, double kinetic) {  // short tracks stay in their voxel
        if (kinetic < 50 * keV && tissue.density > 0.1) phantom.score(voxel, kinetic);
        else release({photon.p, direction, kinetic}, -1);
      };
      if (pick >= cumulative[1]) {
        double kinetic = std::max(energy - 2 * electron_mass_c2, 0.), share = uniform();
        electron(d, kinetic * share);
        return release({p, d, kinetic * (1 - share) + eV}, +1);
      }
      if (pick >= cumulative[0]) return electron(d, energy);
      double cosine, ratio;
      do {  // Klein-Nishina, by rejection in the scattering cosine
        cosine = 2 * uniform() - 1;
        ratio = 1 / (1 + energy / electron_mass_c2 * (1 - cosine));
      } while (2 * uniform() > ratio * ratio * (ratio + 1 / ratio - 1 + cosine * cosine));
      auto scattered = deflect(d, cosine);
      electron((d - ratio * scattered).unit(), energy * (1 - ratio));
      d = scattered;
      energy *= ratio;
      if (energy < kLowest) return phantom.score(voxel, energy);
      b = bin(energy);
    }
  }

 private:
  static constexpr int kBins = 1521;
  static constexpr double kLowest = 10 * keV, kBinsPerLog = 200;
  Phantom& phantom;
  size_t compositions;
  std::vector<Cumulative> perDensity;  // a bin's compositions lie together, for the cache
  std::vector<double> majorant;
};
