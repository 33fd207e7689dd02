// The collisions of electrons and positrons that make new particles.
#pragma once
#include <G4Electron.hh>
#include <optional>
#include <utility>

#include "photons.hh"

// Moller's cross section for an electron that hands on `share` of its energy, over Rutherford's. At most 2.25.
inline double moller(double share, double gamma) {
  double exchange = (2 * gamma - 1) / (gamma * gamma), odds = share / (1 - share);
  return 1 + odds * odds + (1 - exchange) * share * share - exchange * odds;
}

// Bhabha's, for a positron. At most 1.
inline double bhabha(double share, double gamma) {
  double y = 1 / (1 + gamma), z = 1 - 2 * y, b4 = z * z * z, b3 = b4 + z * z, b2 = z * (3 + y * y), b1 = 2 - y * y;
  return 1 - (1 - 1 / (gamma * gamma)) * share * (b1 - share * (b2 - share * (b3 - share * b4)));
}

// Returns the electron that is set free, if one above the cut can be.
inline std::optional<Flight> knockOn(Flight& flight, int charge, double cut) {
  double energy = flight.energy, lowest = cut / energy, highest = charge > 0 ? 1 : 0.5, share;
  if (lowest >= highest) return {};
  double gamma = 1 + energy / electron_mass_c2;
  do share = 1 / (1 / highest + uniform() * (1 / lowest - 1 / highest));
  while (uniform() > (charge > 0 ? bhabha(share, gamma) : moller(share, gamma) / 2.25));
  auto cosine = [&](double part) {
    return std::sqrt(part * (energy + 2 * electron_mass_c2) / (part * energy + 2 * electron_mass_c2));
  };
  auto side = sideways(flight.d);
  Flight freed{flight.p, deflect(flight.d, cosine(share), side), share * energy};
  flight.d = deflect(flight.d, cosine(1 - share), -side);
  flight.energy *= 1 - share;
  return freed;
}

// Two photons, by Heitler's cross section.
inline std::array<Flight, 2> annihilateInFlight(const Flight& positron) {
  double tau = positron.energy / electron_mass_c2, total = positron.energy + 2 * electron_mass_c2;
  double momentum = std::sqrt(positron.energy * total), lowest = (1 - momentum / total) / 2, share;
  do share = lowest * std::pow((1 - lowest) / lowest, uniform());
  while (uniform() > 1 - share + (2 * (tau + 1) * share - 1) / (share * (tau + 2) * (tau + 2)));
  auto first = deflect(positron.d, (share * total - electron_mass_c2) / (share * momentum));
  auto second = (momentum * positron.d - share * total * first).unit();
  return {{{positron.p, first, share * total}, {positron.p, second, (1 - share) * total}}};
}

// The shape of the spectrum differs little between tissues, so one material's serves for all.
class Bremsstrahlung {
 public:
  static constexpr double kSoftest = 20 * keV;  // softer photons are part of the stopping power

  explicit Bremsstrahlung(const G4Material* material) {
    G4EmCalculator calculator;
    intensity = Curves<kBins>(Photons::kTop, 40, [&](double energy) {
      std::array<double, kBins> bins;
      energy = std::max(energy, kSoftest);
      double below = 0;
      for (int b = 0; b < kBins; b++) {
        double edge = energy * (b + 1) / kBins;
        double radiated = calculator.ComputeDEDX(energy, G4Electron::Electron(), "eBrem", material, edge);
        bins[b] = radiated - std::exchange(below, radiated);
      }
      double highest = *std::max_element(bins.begin(), bins.end());
      for (auto& bin : bins) bin /= highest;
      return bins;
    });
  }

  Flight emit(Flight& electron) const {
    auto bins = intensity(electron.energy);
    double share;
    do share = std::pow(float(kSoftest / electron.energy), float(uniform()));
    while (uniform() > bins[std::min(int(share * kBins), kBins - 1)]);
    Flight photon{electron.p, deflect(electron.d, cosine(electron.energy)), share * electron.energy};
    electron.energy -= photon.energy;
    return photon;
  }

  double meanEnergy(double energy) const {  // of the photons that `emit` draws
    auto bins = intensity(energy);
    double radiated = 0, photons = 0;
    for (int b = 0; b < kBins; b++) {
      double low = std::max(energy * b / kBins, kSoftest), high = std::max(energy * (b + 1) / kBins, low);
      radiated += bins[b] * (high - low), photons += bins[b] * std::log(high / low);
    }
    return photons > 0 ? radiated / photons : kSoftest;
  }

  void write(std::ostream& out) const { intensity.write(out); }

 private:
  static constexpr int kBins = 16;

  static double cosine(double energy) {  // a dipole's leading term, carried along with the electron
    double beta = std::sqrt(energy * (energy + 2 * electron_mass_c2)) / (energy + electron_mass_c2);
    double rest = 2 * uniform() - 1;
    return (rest + beta) / (1 + beta * rest);
  }

  Curves<kBins> intensity;  // the energy radiated in even bins up to the electron's own, over the highest bin's
};
