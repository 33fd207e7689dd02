// The voxel grid, its tissues and the energy scored in it. The grid is centred on the origin.
#pragma once
#include <G4Material.hh>
#include <G4NistManager.hh>
#include <G4PhysicalConstants.hh>
#include <G4SystemOfUnits.hh>
#include <G4ThreeVector.hh>
#include <fstream>

struct Tissue {
  int composition;
  double density;  // g/cm3
};

struct Phantom {
  int count[3];
  double spacing[3], perMm[3];
  std::vector<G4Material*> compositions;
  std::vector<Tissue> tissues;
  std::vector<uint16_t> tissueAt;
  std::vector<uint16_t> densestIn;  // of each block of voxels; small enough to stay in the cache
  std::vector<double> deposit;

  explicit Phantom(const std::string& folder) {
    std::ifstream in(folder + "/geometry.txt");
    int n;
    in >> count[0] >> count[1] >> count[2] >> spacing[0] >> spacing[1] >> spacing[2] >> n;
    for (int a = 0; a < 3; a++) perMm[a] = 1 / spacing[a];
    for (int i = 0; i < n; i++) {
      double density, excitation, fraction;
      int elements, z;
      in >> density >> excitation >> elements;
      auto material = new G4Material("c" + std::to_string(i), density * g / cm3, elements);
      while (elements--) {
        in >> z >> fraction;
        material->AddElement(G4NistManager::Instance()->FindOrBuildElement(z), fraction);
      }
      material->GetIonisation()->SetMeanExcitationEnergy(excitation * eV);
      compositions.push_back(material);
    }
    in >> n;
    tissues.resize(n);
    for (auto& tissue : tissues) in >> tissue.composition >> tissue.density;
    tissueAt.resize(at(0, 0, count[2]));
    std::ifstream(folder + "/tissue.u16", std::ios::binary).read((char*)tissueAt.data(), tissueAt.size() * 2);
    densestIn.resize(block(0, 0, count[2] + kBlock));
    for (int k = 0; k < count[2]; k++)
      for (int j = 0; j < count[1]; j++)
        for (int i = 0; i < count[0]; i++)  // tissues come in order of density
          densestIn[block(i, j, k)] = std::max(densestIn[block(i, j, k)], tissueAt[at(i, j, k)]);
  }

  // Adds to a voxel a few calls later, when its memory has arrived. `settle` adds what is still waiting.
  void score(long voxel, double energy) {
    __builtin_prefetch(&deposit[voxel], 1);
    auto& oldest = waiting[scored++ % waiting.size()];
    deposit[oldest.first] += oldest.second;
    oldest = {voxel, energy};
  }
  void settle() {
    for (size_t i = 0; i < waiting.size(); i++) score(0, 0);
  }

  size_t at(int i, int j, int k) const { return i + size_t(count[0]) * (j + size_t(count[1]) * k); }
  size_t block(unsigned i, unsigned j, unsigned k) const {
    return i / kBlock + (count[0] / kBlock + 1) * (j / kBlock + (count[1] / kBlock + 1) * (k / kBlock));
  }
  double index(const G4ThreeVector& p, int axis) const { return p[axis] * perMm[axis] + count[axis] / 2.; }
  const Tissue& tissue(long voxel) const { return tissues[tissueAt[voxel]]; }
  const Tissue& densestNear(const G4ThreeVector& p) const {
    return tissues[densestIn[block(index(p, 0), index(p, 1), index(p, 2))]];
  }
  double nominalDensity(int composition) const { return compositions[composition]->GetDensity() / (g / cm3); }

  G4Material* newMaterial(const Tissue& tissue) const {
    auto base = compositions[tissue.composition];
    int elements = base->GetNumberOfElements();
    auto name = "m" + std::to_string(G4Material::GetNumberOfMaterials());
    auto material = new G4Material(name, tissue.density * g / cm3, elements);
    for (int e = 0; e < elements; e++)
      material->AddElement(const_cast<G4Element*>(base->GetElement(e)), base->GetFractionVector()[e]);
    material->GetIonisation()->SetMeanExcitationEnergy(base->GetIonisation()->GetMeanExcitationEnergy());
    return material;
  }

  // -1 outside the grid.
  long voxelAt(const G4ThreeVector& p) const {
    double i = index(p, 0), j = index(p, 1), k = index(p, 2);
    return i >= 0 && j >= 0 && k >= 0 && i < count[0] && j < count[1] && k < count[2] ? long(at(i, j, k)) : -1;
  }

  // The length that carries a particle just into the next voxel.
  double toNextVoxel(const G4ThreeVector& p, const G4ThreeVector& d) const {
    double nearest = DBL_MAX;
    for (int a = 0; a < 3; a++) {
      double f = index(p, a);
      f -= int(f);
      nearest = std::min(nearest, (d[a] > 0 ? 1 - f : f) * spacing[a] / (std::abs(d[a]) + 1e-12));
    }
    return nearest + kNudge;
  }

  double toNearestFace(const G4ThreeVector& p) const {
    double nearest = DBL_MAX;
    for (int a = 0; a < 3; a++) {
      double f = index(p, a);
      f -= int(f);
      nearest = std::min(nearest, std::min(f, 1 - f) * spacing[a]);
    }
    return nearest;
  }

  // The length that carries a particle to the grid, if it is to meet it at all.
  double toGrid(const G4ThreeVector& p, const G4ThreeVector& d) const {
    double length = 0;
    for (int a = 0; a < 3; a++)
      if (d[a] != 0) length = std::max(length, (-std::copysign(count[a] * spacing[a] / 2, d[a]) - p[a]) / d[a]);
    return length;
  }
  G4ThreeVector entryPoint(const G4ThreeVector& p, const G4ThreeVector& d) const {
    return p + (toGrid(p, d) + kNudge) * d;
  }

  // Whether a particle has left all of the grid behind it.
  bool isBehind(const G4ThreeVector& p, const G4ThreeVector& d) const {
    double reach = 0;
    for (int a = 0; a < 3; a++) reach += std::abs(d[a]) * count[a] * spacing[a] / 2;
    return p.dot(d) > reach;
  }

  static constexpr double kNudge = 1e-4 * mm;
  static constexpr unsigned kBlock = 8;
  std::array<std::pair<long, double>, 8> waiting{};
  size_t scored = 0;
};
