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

  explicit Photons(Phantom& phantom)
      : phantom(phantom), perDensity(phantom.compositions.size() * kBins), majorant(kBins) {
    G4EmCalculator calculator;
    for (size_t c = 0; c < phantom.compositions.size(); c++)
      for (int b = 0; b < kBins; b++) {
        double energy = kLowest * std::exp((b + .5) / kBinsPerLog), sum = 0;
        int slot = 0;
        for (auto process : {"compt", "phot", "conv"}) {
          sum += calculator.ComputeCrossSectionPerVolume(energy, G4Gamma::Gamma(), process, phantom.compositions[c]);
          perDensity[c * kBins + b][slot++] = sum / phantom.nominalDensity(c);
        }
      }
    for (auto& tissue : phantom.tissues)
      for (int b = 0; b < kBins; b++)
        majorant[b] = std::max(majorant[b], perDensity[tissue.composition * kBins + b][2] * tissue.density);
  }

  void transport(Flight photon) const {
    auto& [p, d, energy] = photon;
    for (int b = bin(energy);;) {
      p += exponential() / majorant[b] * d;
      long voxel = phantom.voxelAt(p);
      if (voxel < 0) return;
      double draw = uniform() * majorant[b];
      auto& densest = phantom.densestNear(p);  // 5 % allows for lighter tissue that attenuates more per gram
      if (draw >= 1.05 * densest.density * perDensity[densest.composition * kBins + b][2]) continue;
      auto& tissue = phantom.tissue(voxel);
      auto& cumulative = perDensity[tissue.composition * kBins + b];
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
  static constexpr int kBins = 1400;
  static constexpr double kLowest = 10 * keV, kBinsPerLog = 200;
  static int bin(double energy) { return std::clamp(int(std::log(energy / kLowest) * kBinsPerLog), 0, kBins - 1); }
  Phantom& phantom;
  std::vector<std::array<double, 3>> perDensity;  // cumulative: Compton, photoelectric, pair
  std::vector<double> majorant;
};
