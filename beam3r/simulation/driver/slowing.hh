// How one material slows and scatters protons and light ions. Everything is per mm at unit density.
#pragma once
#include <G4EmCalculator.hh>
#include <G4Proton.hh>
#include <G4WentzelOKandVIxSection.hh>

#include "nuclear.hh"

inline double momentumSquared(double energy) { return energy * (energy + 2 * proton_mass_c2); }
inline double betaSquared(double energy) { return momentumSquared(energy) / std::pow(energy + proton_mass_c2, 2); }

// Squared screening angles. In light elements Geant4's is twice Moliere's, which matters most in thin layers.
inline double moliereScreening(const G4Material*, double z, double energy) {
  return 2.007e-5 * std::cbrt(z * z) * (1 + 3.34 * std::pow(z * fine_structure_const, 2) / betaSquared(energy)) /
         momentumSquared(energy);
}

inline double geant4Screening(const G4Material* material, double z, double energy) {
  struct Wentzel : G4WentzelOKandVIxSection {
    using G4WentzelOKandVIxSection::screenZ;  // in 1 - cosine
  } wentzel;
  wentzel.Initialise(G4Proton::Proton(), -1);
  wentzel.SetupKinematic(energy, material);
  wentzel.SetupTarget(z, DBL_MAX);
  return 2 * wentzel.screenZ;
}

struct Coulomb {
  double kickFromSquared;  // scattering is Gaussian below the angle kickFrom / (p beta), and single kicks above it
  double (*screening)(const G4Material*, double z, double energy);
};

class Slowing {
 public:
  Curves<1> stopping;
  Curves<5> rates;  // variance of the soft scattering, kicks, variance of the loss, proton and neutron collisions

  // `shortfall` is a share of the stopping power to leave out below about 120 MeV.
  Slowing(const G4Material* material, Coulomb coulomb, double shortfall, Collisions& protons, Collisions& neutrons)
      : kickFromSquared(coulomb.kickFromSquared) {
    G4EmCalculator calculator;
    double density = material->GetDensity() / (g / cm3), weighted = 0, total = 0;
    auto atoms = [&](size_t e) { return material->GetVecNbOfAtomsPerVolume()[e] / density; };
    for (size_t e = 0; e < material->GetNumberOfElements(); e++) {
      double weight = atoms(e) * std::pow(material->GetElement(e)->GetZ(), 2);
      weighted += weight * material->GetElement(e)->GetN(), total += weight;
    }
    massNumber = weighted / total;
    stopping = Curves<1>(Collisions::kTop, Collisions::kSteps, [&](double energy) {
      double kept = 1 - shortfall / (1 + std::pow(energy / (120 * MeV), 6));
      return std::array{kept * calculator.ComputeDEDX(energy, G4Proton::Proton(), "hIoni", material) / density};
    });
    rates = Curves<5>(Collisions::kTop, Collisions::kSteps, [&](double energy) {
      double p2 = momentumSquared(energy), beta2 = betaSquared(energy), soft = 0, kicks = 0;
      double rutherford = 4 * pi * std::pow(classic_electr_radius * electron_mass_c2, 2);
      double transfer = 2 * electron_mass_c2 * beta2 / (1 - beta2);
      for (size_t e = 0; e < material->GetNumberOfElements(); e++) {
        double z = material->GetElement(e)->GetZ(), strength = rutherford * atoms(e) * z / (p2 * beta2);
        double screening = coulomb.screening(material, z, energy);
        auto below = [&](double limit) { return std::log1p(limit / screening) - limit / (limit + screening); };
        soft += strength * (z * below(softLimit(energy)) + below(2 * electron_mass_c2 * transfer / p2)) / 2;
        kicks += strength * z / softLimit(energy);
      }
      double bohr = twopi_mc2_rcl2 * material->GetElectronDensity() / density * transfer * (1 / beta2 - 0.5);
      return std::array{soft, kicks, bohr, protons.rate(material, energy) / density,
                        neutrons.rate(material, energy) / density};
    });
  }

  static void diffuse(G4ThreeVector& d, double sigma) {
    G4ThreeVector any(gaussian(), gaussian(), gaussian());
    d += sigma * (any - any.dot(d) * d);
    d *= 1.5 - d.mag2() / 2;
  }

  void kick(G4ThreeVector& d, double energy) const {
    double squared = softLimit(energy) / uniform();
    double nuclearSize = 3.47e-6 * std::pow(massNumber, 0.54) * momentumSquared(energy) * squared;
    if (squared < 1 && uniform() * std::pow(1 + nuclearSize, 4) < 1) d = deflect(d, 1 - squared / 2);
  }

 private:
  double softLimit(double energy) const { return kickFromSquared / (momentumSquared(energy) * betaSquared(energy)); }

  double kickFromSquared, massNumber;
};
