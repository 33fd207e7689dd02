// The angle after one step of multiple scattering, distributed as in the physics list's Urban model.
// The constants are read off that model in soft tissue and bone.
#pragma once
#include <G4Material.hh>
#include <G4SystemOfUnits.hh>

#include "sampling.hh"

class MultipleScattering {
 public:
  MultipleScattering(const G4Material* material, bool isPositron) {
    double z = material->GetIonisation()->GetZeffective();
    double radiationLength = material->GetRadlen() * material->GetDensity() / (g / cm3);
    radiationLengthsPerMm = (isPositron ? 1.41 - 0.023 * z : 1) / radiationLength;
    highland = 13.6 * MeV * (0.873 + 0.0078 * z);
  }

  // The thickness is in mm at unit density, and `mean` is the cosine that the transport cross section predicts.
  // In s = (1 - cosine) / theta0^2 the density is exp(-s), with Highland's theta0, and beyond s = 2.5 falls as s^-2.5.
  // Where that scatters less than `mean` asks for, a few particles turn anywhere. Where it scatters more, it stands.
  double cosine(double thickness, double before, double after, double mean) const {
    if (after < before / 2) return wideCosine(mean);
    double lengths = thickness * radiationLengthsPerMm;
    double width = highland * (1 + 0.0425 * std::log(float(std::max(lengths, 1e-6))));
    double variance = width * width * lengths * (before + mass) * (after + mass) /
                      (before * (before + 2 * mass) * after * (after + 2 * mass));  // over p beta, before and after
    double scale = variance * (1 - variance * (1. / 12));
    if (variance > kWidest * kWidest || kCore - scale * kCoreMoment < 0.999 * kCore * mean) return wideCosine(mean);

    double root = std::sqrt(kJoin * scale / 2), beyond = root * root * root;  // the tail ends at 180 degrees
    double total = kCore + kTail * (1 - beyond), moment = kCoreMoment + kTailMoment * (1 - root);
    double pick = uniform() * std::max(total, (total - scale * moment) / mean);
    if (pick < kCore) return 1 + scale * std::log(float(1 - pick));
    if (pick < total) return 1 - scale * kJoin * std::pow(float(1 - (pick - kCore) / kTail), -2.f / 3);
    return 2 * uniform() - 1;
  }

  void write(std::ostream& out) const { out << radiationLengthsPerMm << ' ' << highland << '\n'; }

 private:
  static constexpr double mass = electron_mass_c2, kWidest = pi / 6, kJoin = 2.5;
  static inline const double kAtJoin = std::exp(-kJoin);
  static inline const double kCore = 1 - kAtJoin, kCoreMoment = 1 - (1 + kJoin) * kAtJoin;
  static inline const double kTail = kAtJoin * kJoin / (kJoin - 1), kTailMoment = kAtJoin * kJoin * kJoin / (kJoin - 2);

  // A power of 1 + cosine on an even floor, with the first two Legendre moments `mean` and `mean`^2.5.
  static double wideCosine(double mean) {
    double second = mean * mean * std::sqrt(mean), power = (mean + 3 * second) / (mean - second);
    if (mean < 1e-3 || uniform() * power > (power + 2) * mean) return 2 * uniform() - 1;
    return 2 * std::pow(float(uniform()), float(1 / (power + 1))) - 1;
  }

  double radiationLengthsPerMm;  // at unit density; the model scatters positrons as if there were a third more
  double highland;
};
