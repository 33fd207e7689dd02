// Condensed-history transport of protons, neutrons and light ions, on Geant4's stopping powers and nuclear models.
// Knock-on electrons and heavy recoils stay in their voxel. Nuclear gamma rays escape.
#pragma once
#include <G4Neutron.hh>
#include <G4Proton.hh>

#include "nuclear.hh"
#include "photons.hh"

class Hadrons {
 public:
  explicit Hadrons(Phantom& phantom) : phantom(phantom) {
    for (size_t c = 0; c < phantom.compositions.size(); c++) media.push_back(tabulate(c));
  }

  void transport(Flight flight, const G4ParticleDefinition* kind) {
    auto& [p, d, energy] = flight;
    double mass = kind->GetPDGMass() / proton_mass_c2, chargeSquared = std::pow(kind->GetPDGCharge(), 2);
    bool isProton = kind == G4Proton::Proton(), isNeutron = kind == G4Neutron::Neutron();
    double toCollision = exponential(), toKick = exponential();
    for (long voxel; (voxel = phantom.voxelAt(p)) >= 0;) {
      if (energy < mass * MeV) return phantom.score(voxel, energy);
      auto [composition, density] = phantom.tissue(voxel);
      auto& medium = media[composition];
      double stopping = chargeSquared * density * medium.stopping(energy / mass)[0];
      double length = std::min(phantom.toNextVoxel(p, d), 0.15 * energy / (stopping + 1e-12));
      double middle = (energy - stopping * length / 2) / mass;
      auto [softVariance, kickRate, straggling, protonRate, neutronRate] = medium.rates(middle);
      double collisionRate = density * (isProton ? protonRate : isNeutron ? neutronRate : 0);
      bool collides = length * collisionRate > toCollision;
      if (collides) length = toCollision / collisionRate;
      toCollision -= length * collisionRate;
      p += length * d;
      if (!isNeutron) {
        double thickness = length * density * chargeSquared, loss = length * stopping;
        if (loss > 0.01 * energy) loss = thickness * medium.stopping(middle)[0];  // Geant4's own rule
        phantom.score(voxel, loss);
        energy = std::max(energy - loss + std::sqrt(thickness * straggling) * gaussian(), 0.);
        G4ThreeVector any(gaussian(), gaussian(), gaussian());
        d += std::sqrt(thickness * softVariance) / mass * (any - any.dot(d) * d);
        d *= 1.5 - d.mag2() / 2;
        if (isProton)
          for (toKick -= thickness * kickRate; toKick < 0; toKick += exponential()) kick(d, medium, middle);
      }
      if (collides) {
        // A copy, because the fragments' own collisions add to the store.
        Outcome outcome = (isProton ? protons : neutrons).draw(phantom.compositions[composition], energy);
        phantom.score(voxel, outcome.localShare * energy);
        double azimuth = twopi * uniform();
        for (auto& fragment : outcome.fragments)
          transport({p, fragment.d.rotateZ(azimuth).rotateUz(d.unit()), fragment.share * energy}, fragment.kind);
        return;
      }
    }
  }

 private:
  struct Medium {
    double massNumber;
    Curves<1> stopping;
    Curves<5> rates;  // per mm at unit density
  };

  static double momentumSquared(double energy) { return energy * (energy + 2 * proton_mass_c2); }
  static double betaSquared(double energy) { return momentumSquared(energy) / std::pow(energy + proton_mass_c2, 2); }

  // Coulomb scattering is Gaussian below this squared angle, and drawn one collision at a time above it.
  static double softLimit(double energy) { return 0.5 * MeV * MeV / (momentumSquared(energy) * betaSquared(energy)); }

  static void kick(G4ThreeVector& d, const Medium& medium, double energy) {
    double squared = softLimit(energy) / uniform();
    double nuclearSize = 3.47e-6 * std::pow(medium.massNumber, 0.54) * momentumSquared(energy) * squared;
    if (squared < 1 && uniform() * std::pow(1 + nuclearSize, 4) < 1) d = deflect(d, 1 - squared / 2);
  }

  Medium tabulate(int composition) {
    G4EmCalculator calculator;
    auto material = phantom.compositions[composition];
    double density = phantom.nominalDensity(composition), weighted = 0, total = 0;
    auto atoms = [&](size_t e) { return material->GetVecNbOfAtomsPerVolume()[e] / density; };
    for (size_t e = 0; e < material->GetNumberOfElements(); e++) {
      double weight = atoms(e) * std::pow(material->GetElement(e)->GetZ(), 2);
      weighted += weight * material->GetElement(e)->GetN(), total += weight;
    }
    Medium medium{weighted / total};
    medium.stopping = Curves<1>(Collisions::kTop, [&](double energy) {
      // Tracked through 1 mm voxels, Geant4's protons lose slightly less than its tables say. Fitted in uniform blocks.
      double shortfall = (density < 0.5 ? 0.0029 : 0.0051) / (1 + std::pow(energy / (120 * MeV), 6));
      return std::array{(1 - shortfall) * calculator.ComputeDEDX(energy, G4Proton::Proton(), "hIoni", material) / density};
    });
    medium.rates = Curves<5>(Collisions::kTop, [&](double energy) {
      double p2 = momentumSquared(energy), beta2 = betaSquared(energy), soft = 0, kicks = 0;
      double rutherford = 4 * pi * std::pow(classic_electr_radius * electron_mass_c2, 2);
      double transfer = 2 * electron_mass_c2 * beta2 / (1 - beta2);
      for (size_t e = 0; e < material->GetNumberOfElements(); e++) {
        double z = material->GetElement(e)->GetZ(), strength = rutherford * atoms(e) * z / (p2 * beta2);
        double screening =  // Moliere's
            2.007e-5 * std::cbrt(z * z) * (1 + 3.34 * std::pow(z * fine_structure_const, 2) / beta2) / p2;
        auto below = [&](double limit) { return std::log1p(limit / screening) - limit / (limit + screening); };
        soft += strength * (z * below(softLimit(energy)) + below(2 * electron_mass_c2 * transfer / p2)) / 2;
        kicks += strength * z / softLimit(energy);
      }
      double bohr = twopi_mc2_rcl2 * material->GetElectronDensity() / density * transfer * (1 / beta2 - 0.5);
      return std::array{soft, kicks, bohr, protons.rate(material, energy) / density,
                        neutrons.rate(material, energy) / density};
    });
    return medium;
  }

  Phantom& phantom;
  Collisions protons{G4Proton::Proton()}, neutrons{G4Neutron::Neutron()};
  std::vector<Medium> media;
};
