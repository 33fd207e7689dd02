// The phantom as Geant4 geometry, with its magnetic field and its scorer.
#pragma once
#include <G4Box.hh>
#include <G4ChordFinder.hh>
#include <G4ExactHelixStepper.hh>
#include <G4FieldManager.hh>
#include <G4LogicalVolume.hh>
#include <G4Mag_UsualEqRhs.hh>
#include <G4PVParameterised.hh>
#include <G4PVPlacement.hh>
#include <G4PVReplica.hh>
#include <G4Step.hh>
#include <G4TransportationManager.hh>
#include <G4UniformMagField.hh>
#include <G4UserSteppingAction.hh>
#include <G4VNestedParameterisation.hh>
#include <G4VUserDetectorConstruction.hh>

#include "phantom.hh"

struct Voxels : G4VNestedParameterisation {
  const Phantom& phantom;
  std::vector<G4Material*> materials;

  explicit Voxels(const Phantom& phantom) : phantom(phantom) {
    for (auto& tissue : phantom.tissues) materials.push_back(phantom.newMaterial(tissue));
  }
  G4Material* ComputeMaterial(G4VPhysicalVolume*, const G4int k, const G4VTouchable* parent) override {
    if (!parent) return materials[0];
    return materials[phantom.tissueAt[phantom.at(parent->GetReplicaNumber(0), parent->GetReplicaNumber(1), k)]];
  }
  G4int GetNumberOfMaterials() const override { return materials.size(); }
  G4Material* GetMaterial(G4int i) const override { return materials[i]; }
  void ComputeTransformation(const G4int k, G4VPhysicalVolume* volume) const override {
    volume->SetTranslation({0, 0, (k + .5 - phantom.count[2] / 2.) * phantom.spacing[2]});
  }
};

// Without `tracked`, Geant4 only supplies physics data, and skipping the voxels saves most of its start-up.
struct World : G4VUserDetectorConstruction {
  const Phantom& phantom;
  double fieldTesla;
  bool tracked;
  G4LogicalVolume* voxel = nullptr;

  World(const Phantom& phantom, double fieldTesla, bool tracked)
      : phantom(phantom), fieldTesla(fieldTesla), tracked(tracked) {}

  G4VPhysicalVolume* Construct() override {
    auto vacuum = G4NistManager::Instance()->FindOrBuildMaterial("G4_Galactic");
    auto box = [&](const char* name, double x, double y, double z) {
      return new G4LogicalVolume(new G4Box(name, x / 2, y / 2, z / 2), vacuum, name);
    };
    auto [nx, ny, nz] = phantom.count;
    auto [sx, sy, sz] = phantom.spacing;
    auto world = box("world", 40 * m, 40 * m, 40 * m), grid = box("grid", nx * sx, ny * sy, nz * sz);
    new G4PVPlacement(nullptr, {}, grid, "grid", world, false, 0);
    if (tracked) {
      auto row = box("row", nx * sx, sy, nz * sz), column = box("column", sx, sy, nz * sz);
      voxel = box("voxel", sx, sy, sz);
      new G4PVReplica("row", row, grid, kYAxis, ny, sy);
      new G4PVReplica("column", column, row, kXAxis, nx, sx);
      new G4PVParameterised("voxel", voxel, column, kZAxis, nz, new Voxels(phantom));
    } else {
      grid->SetMaterial(phantom.compositions.back());
    }
    return new G4PVPlacement(nullptr, {}, world, "world", nullptr, false, 0);
  }

  void ConstructSDandField() override {
    if (fieldTesla == 0) return;
    auto field = new G4UniformMagField(G4ThreeVector(0, 0, fieldTesla * tesla));
    auto manager = G4TransportationManager::GetTransportationManager()->GetFieldManager();
    manager->SetDetectorField(field);
    manager->SetChordFinder(new G4ChordFinder(field, 0.01 * mm, new G4ExactHelixStepper(new G4Mag_UsualEqRhs(field))));
  }
};

struct Scorer : G4UserSteppingAction {
  Phantom& phantom;
  const World& world;

  Scorer(Phantom& phantom, const World& world) : phantom(phantom), world(world) {}

  void UserSteppingAction(const G4Step* step) override {
    auto where = step->GetPreStepPoint()->GetTouchable();
    if (where->GetVolume()->GetLogicalVolume() == world.voxel)
      phantom.deposit[phantom.at(where->GetReplicaNumber(1), where->GetReplicaNumber(2), where->GetReplicaNumber(0))] +=
          step->GetTotalEnergyDeposit();
    else if (where->GetHistoryDepth() == 0 && step->GetTrack()->GetCurrentStepNumber() > 1)
      step->GetTrack()->SetTrackStatus(fStopAndKill);  // it has left the grid
  }
};
