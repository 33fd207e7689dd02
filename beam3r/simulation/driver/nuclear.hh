// Nuclear collisions of protons and neutrons. Geant4's models make the outcomes, which are kept and drawn again.
#pragma once
#include <G4HadFinalState.hh>
#include <G4HadProjectile.hh>
#include <G4HadronicInteraction.hh>
#include <G4HadronicProcess.hh>
#include <G4HadronicProcessStore.hh>
#include <G4Nucleus.hh>
#include <map>

#include "phantom.hh"
#include "sampling.hh"

struct Fragment {
  const G4ParticleDefinition* kind;
  G4ThreeVector d;  // the projectile moves along z
  double share;     // of its kinetic energy
};

struct Outcome {
  double localShare;
  std::vector<Fragment> fragments;
};

class Collisions {
 public:
  static constexpr double kTop = 301.056 * MeV;  // 250 MeV and its spread
  static constexpr int kSteps = 224;

  explicit Collisions(const G4ParticleDefinition* kind) : kind(kind) {}

  double rate(const G4Material* material, double energy) {
    double sum = 0;
    for (size_t e = 0; e < material->GetNumberOfElements(); e++) {
      auto [elastic, inelastic] = crossSections(material, e)(energy);
      sum += material->GetVecNbOfAtomsPerVolume()[e] * (elastic + inelastic);
    }
    return sum;
  }

  const Outcome& draw(const G4Material* material, double energy) {
    double pick = uniform() * rate(material, energy);
    for (size_t e = 0; e < material->GetNumberOfElements(); e++)
      for (int channel : {0, 1}) {
        pick -= material->GetVecNbOfAtomsPerVolume()[e] * crossSections(material, e)(energy)[channel];
        if (pick <= 0) return recall(material->GetElement(e), channel ? fHadronInelastic : fHadronElastic, energy);
      }
    return miss;
  }

 private:
  static constexpr size_t kKept = 1000;
  static constexpr double kBinsPerRoot = 4;

  const Curves<2>& crossSections(const G4Material* material, int index) {
    auto element = material->GetElement(index);
    auto [entry, isNew] = perAtom.try_emplace(element);
    auto store = G4HadronicProcessStore::Instance();
    if (isNew)
      entry->second = Curves<2>(kTop, kSteps, [&](double energy) {
        return std::array{store->GetElasticCrossSectionPerAtom(kind, energy, element, material),
                          store->GetInelasticCrossSectionPerAtom(kind, energy, element, material)};
      });
    return entry->second;
  }

  const Outcome& recall(const G4Element* element, G4HadronicProcessType type, double energy) {
    int bin = std::sqrt(energy) * kBinsPerRoot + uniform();
    auto& outcomes = kept[{element, type, bin}];
    size_t index = randomBits() % kKept;
    if (index < outcomes.size()) return outcomes[index];
    return outcomes.emplace_back(collide(element, type, std::pow(std::max(bin, 1) / kBinsPerRoot, 2)));
  }

  Outcome collide(const G4Element* element, G4HadronicProcessType type, double energy) const {
    G4HadProjectile projectile(G4DynamicParticle(kind, {0, 0, 1}, energy));
    G4Nucleus nucleus(int(std::lround(element->GetN())), element->GetZasInt());
    for (auto model : G4HadronicProcessStore::Instance()->FindProcess(kind, type)->GetHadronicInteractionList()) {
      if (energy < model->GetMinEnergy() || energy > model->GetMaxEnergy()) continue;
      auto state = model->ApplyYourself(projectile, nucleus);
      Outcome outcome{state->GetLocalEnergyDeposit() / energy};
      if (state->GetStatusChange() == isAlive)
        outcome.fragments.push_back({kind, state->GetMomentumChange(), state->GetEnergyChange() / energy});
      for (size_t i = 0; i < state->GetNumberOfSecondaries(); i++) {
        std::unique_ptr<G4DynamicParticle> made(state->GetSecondary(i)->GetParticle());
        auto product = made->GetDefinition();
        double share = made->GetKineticEnergy() / energy;
        if (product->GetBaryonNumber() > 4) outcome.localShare += share;
        else if (product->GetBaryonNumber() > 0) outcome.fragments.push_back({product, made->GetMomentumDirection(), share});
      }
      state->Clear();
      return outcome;
    }
    return miss;
  }

  const G4ParticleDefinition* kind;
  const Outcome miss{0, {{kind, {0, 0, 1}, 1}}};
  std::map<const G4Element*, Curves<2>> perAtom;
  std::map<std::tuple<const G4Element*, int, int>, std::vector<Outcome>> kept;
};
