// Random draws and table look-ups for the transport loops, where Geant4's own would be most of the time.
#pragma once
#include <G4PhysicalConstants.hh>
#include <G4ThreeVector.hh>
#include <ostream>
#include <random>

inline uint64_t randomState;

inline uint64_t randomBits() {  // SplitMix64 (Steele, Lea and Flood, 2014)
  uint64_t z = randomState += 0x9e3779b97f4a7c15;
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
  z = (z ^ z >> 27) * 0x94d049bb133111eb;
  return z ^ z >> 31;
}

inline double uniform() { return (int64_t(randomBits() >> 12) + .5) * 0x1p-52; }
inline double exponential() { return -std::log(float(uniform())); }

inline double gaussian() {
  static const auto pool = [] {
    std::mt19937 engine;
    std::normal_distribution<float> normal;
    std::vector<float> values(8192);
    double squares = 0;
    for (size_t i = 0; i < values.size(); i += 2) {
      values[i + 1] = -(values[i] = normal(engine));
      squares += 2 * values[i] * values[i];
    }
    for (auto& value : values) value *= std::sqrt(values.size() / squares);
    return values;
  }();
  return pool[randomBits() % 8192];
}

// A unit vector at right angles to d, at a random azimuth.
inline G4ThreeVector sideways(const G4ThreeVector& d) {
  G4ThreeVector any(gaussian(), gaussian(), gaussian());
  return (any - any.dot(d) * d).unit();
}

inline G4ThreeVector deflect(const G4ThreeVector& d, double cosine, const G4ThreeVector& side) {
  return cosine * d + std::sqrt(std::max(0., 1 - cosine * cosine)) * side;
}

inline G4ThreeVector deflect(const G4ThreeVector& d, double cosine) { return deflect(d, cosine, sideways(d)); }

// N functions of x on [0, top], interpolated linearly in the square root of x.
template <size_t N, class Stored = double>
class Curves {
 public:
  using Row = std::array<double, N>;
  Curves() = default;
  template <class Function>
  Curves(double top, int steps, Function function) : steps(steps), scale(steps / std::sqrt(top)) {
    for (int i = 0; i <= steps + 1; i++) {
      Row row = function(std::pow(std::max(double(i), .5) / scale, 2));
      std::copy(row.begin(), row.end(), rows.emplace_back().begin());
    }
  }
  Row operator()(double x) const {
    double position = std::min(std::sqrt(x) * scale, double(steps));
    int i = position;
    Row row;
    for (size_t n = 0; n < N; n++) row[n] = rows[i][n] + (position - i) * (rows[i + 1][n] - rows[i][n]);
    return row;
  }
  void write(std::ostream& out) const {  // the scale, then the rows
    out << scale;
    for (auto& row : rows)
      for (auto value : row) out << ' ' << value;
    out << '\n';
  }

 private:
  int steps;
  double scale;
  std::vector<std::array<Stored, N>> rows;
};
