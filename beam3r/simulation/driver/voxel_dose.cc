// Scores energy deposit on a voxel grid, driven by beam3r/simulation/geant4.py.
//
// usage: voxel_dose DIR photon|proton geant4|condensed|tables FIELD_Z_TESLA AIR AIR_BEFORE_SOURCE_MM
//                   AIR_SCATTER_SHARE WET_MM
//   AIR               1 or 0; see Upstream for this and what follows it
//   DIR/geometry.txt  nx ny nz sx sy sz, the compositions, then the (composition, density) tissues
//   DIR/tissue.u16    tissue index per voxel, x fastest
//   stdin             batches: an int64 count and an int64 seed, then float32 rows x y z dx dy dz E (mm, MeV)
// After each batch it writes DIR/deposit.f32 (MeV per voxel) and prints "done" on stderr.
//
// "geant4" leaves every charged particle to Geant4. "condensed" moves them in this program's own loops.
// "tables" only writes the photon and electron data of those loops to DIR/tables.txt.
#include <G4EmParameters.hh>
#include <G4Event.hh>
#include <G4PhysListFactory.hh>
#include <G4Positron.hh>
#include <G4RunManager.hh>
#include <G4VUserPrimaryGeneratorAction.hh>

#include "electrons.hh"
#include "hadrons.hh"
#include "upstream.hh"
#include "world.hh"

struct Source : G4VUserPrimaryGeneratorAction {
  static constexpr int kRowsPerEvent = 50;
  std::function<void(Flight)> launch;
  double topEnergy = 0;
  int64_t rowsLeft = 0;
  G4Event* event = nullptr;

  void GeneratePrimaries(G4Event* current) override {
    event = current;
    launchRows(kRowsPerEvent);
  }

  void launchRows(int64_t most) {
    for (; most > 0 && rowsLeft > 0; most--, rowsLeft--) {
      float r[7];
      if (fread_unlocked(r, 4, 7, stdin) != 7) _Exit(2);
      if (!(r[6] <= topEnergy))
        fprintf(stderr, "a primary has %g MeV; the tables end at %g MeV\n", r[6], topEnergy), _Exit(2);
      launch({G4ThreeVector(r[0], r[1], r[2]), G4ThreeVector(r[3], r[4], r[5]).unit(), r[6]});
    }
  }

  void handToGeant4(const Flight& flight, const G4ParticleDefinition* kind) {
    auto particle = new G4PrimaryParticle(kind);
    particle->SetKineticEnergy(flight.energy);
    particle->SetMomentumDirection(flight.d);
    auto vertex = new G4PrimaryVertex(flight.p, 0);
    vertex->SetPrimary(particle);
    event->AddPrimaryVertex(vertex);
  }
};

static void connectPhotons(Source* source, Phantom& phantom, const Upstream& upstream, bool tracked,
                           double fieldTesla) {
  auto photons = new Photons(phantom);
  source->topEnergy = Photons::kTop;
  source->launch = [photons, approach = PhotonApproach(phantom, upstream), &phantom](Flight f) {
    if (approach.arrives(f)) photons->transport({phantom.entryPoint(f.p, f.d), f.d, f.energy});
  };
  if (tracked) {
    photons->release = [=](const Flight& flight, int charge) {
      source->handToGeant4(flight, charge > 0 ? (G4ParticleDefinition*)G4Positron::Positron() : G4Electron::Electron());
    };
  } else {
    auto electrons = new Electrons(phantom, *photons, fieldTesla);
    photons->release = [=](const Flight& flight, int charge) { electrons->transport(flight, charge); };
  }
}

static int writeTables(const std::string& path, Phantom& phantom, const Upstream& upstream) {
  std::ofstream out(path);
  out.precision(9);
  auto materials = std::vector<const G4Material*>(phantom.compositions.begin(), phantom.compositions.end());
  materials.push_back(upstream.airMaterial);
  for (auto material : materials)
    for (auto& bin : Photons::attenuation(material))
      for (auto value : bin) out << value << ' ';
  out << '\n';
  Photons photons(phantom);
  Electrons(phantom, photons, 0).write(out);
  return !out.flush();
}

static void connectProtons(Source* source, Phantom& phantom, const Upstream& upstream, bool tracked) {
  auto hadrons = tracked ? nullptr : new Hadrons(phantom);
  source->topEnergy = Collisions::kTop;
  source->launch = [=, approach = ProtonApproach(phantom, upstream), &phantom](Flight f) {
    if (!approach.arrives(f)) return;
    if (tracked) source->handToGeant4(f, G4Proton::Proton());
    else hadrons->transport({phantom.entryPoint(f.p, f.d), f.d, f.energy}, G4Proton::Proton());
  };
}

int main(int argc, char** argv) {
  if (argc != 9) return fprintf(stderr, "see the head of voxel_dose.cc for usage\n"), 2;
  std::string folder = argv[1], particle = argv[2];
  bool tracked = std::string(argv[3]) == "geant4";
  double fieldTesla = atof(argv[4]);

  auto run = new G4RunManager;
  Phantom phantom(folder);
  Upstream upstream{atoi(argv[5]) != 0, atof(argv[6]), atof(argv[7]), atof(argv[8])};
  auto world = new World(phantom, fieldTesla, tracked);
  run->SetUserInitialization(world);
  auto physics = G4PhysListFactory(0).GetReferencePhysList("QGSP_BIC_EMV");
  physics->SetVerboseLevel(0);
  run->SetUserInitialization(physics);
  G4EmParameters::Instance()->SetGeneralProcessActive(false);
  auto source = new Source;
  run->SetUserAction(source);
  run->SetUserAction(new Scorer(phantom, *world));
  run->Initialize();
  run->BeamOn(0);
  if (std::string(argv[3]) == "tables") _Exit(writeTables(folder + "/tables.txt", phantom, upstream));
  if (particle == "photon") connectPhotons(source, phantom, upstream, tracked, fieldTesla);
  else connectProtons(source, phantom, upstream, tracked);

  for (int64_t header[2]; fread(header, 8, 2, stdin) == 2;) {
    source->rowsLeft = header[0];
    G4Random::setTheSeed(randomState = header[1]);
    phantom.deposit.assign(phantom.tissueAt.size(), 0);
    if (tracked) run->BeamOn((source->rowsLeft + Source::kRowsPerEvent - 1) / Source::kRowsPerEvent);
    else source->launchRows(source->rowsLeft);
    phantom.settle();
    std::vector<float> values(phantom.deposit.begin(), phantom.deposit.end());
    std::ofstream out(folder + "/deposit.f32", std::ios::binary);
    if (!out.write((char*)values.data(), values.size() * 4).flush()) return perror("deposit.f32"), 1;
    fprintf(stderr, "done\n");
  }
  _Exit(0);
}
