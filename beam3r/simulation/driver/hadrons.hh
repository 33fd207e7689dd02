// Condensed-history transport of protons, neutrons and light ions, on Geant4's stopping powers and nuclear models.
// Knock-on electrons and heavy recoils stay in their voxel. Nuclear gamma rays escape.
#pragma once
#include <G4Neutron.hh>

#include "photons.hh"
#include "slowing.hh"

class Hadrons {
 public:
  explicit Hadrons(Phantom& phantom) : phantom(phantom) {
    for (size_t c = 0; c < phantom.compositions.size(); c++) {
      // Tracked through 1 mm voxels, Geant4's protons lose slightly less than its tables say. Fitted in uniform blocks.
      double shortfall = phantom.nominalDensity(c) < 0.5 ? 0.0029 : 0.0051;
      media.emplace_back(phantom.compositions[c], kCoulomb, shortfall, protons, neutrons);
    }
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
        Slowing::diffuse(d, std::sqrt(thickness * softVariance) / mass);
        if (isProton)
          for (toKick -= thickness * kickRate; toKick < 0; toKick += exponential()) medium.kick(d, middle);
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
  static constexpr Coulomb kCoulomb{0.5 * MeV * MeV, moliereScreening};  // about one kick in 10 mm of water
  Phantom& phantom;
  Collisions protons{G4Proton::Proton()}, neutrons{G4Neutron::Neutron()};
  std::vector<Slowing> media;
};
