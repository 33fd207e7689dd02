// A layer, decoded, and sampled along straight lines in LPS millimetres. Beyond its box it reads as `outside`, or else as code 0.

class Volume {
  static async decode(layer, smooth) {
    const text = atob(layer.data);
    const packed = new Uint8Array(text.length);
    for (let n = 0; n < text.length; n++) packed[n] = text.charCodeAt(n);
    const stream = new Blob([packed]).stream().pipeThrough(new DecompressionStream("deflate"));
    const bytes = new Uint8Array(await new Response(stream).arrayBuffer());
    const codes = new Uint16Array(bytes.length / 2);
    for (let n = 0, code = 0; n < codes.length; n++) {
      codes[n] = code = (code + bytes[n] + (bytes[codes.length + n] << 8)) & 0xffff;
    }
    return Object.assign(new Volume(), { layer, codes, smooth });
  }

  at(pointMm) {
    return this.line(pointMm, [0, 0, 0], new Float32Array(1))[0];
  }

  // Whether a dose's own grid reaches this point.
  covers(pointMm) {
    const { to_index: rows, shape_xyz: shape } = this.layer.whole;
    return rows.every((row, axis) => {
      const index = row[0] * pointMm[0] + row[1] * pointMm[1] + row[2] * pointMm[2] + row[3];
      return index >= -0.5 && index < shape[axis] - 0.5;
    });
  }

  // Fills `out` with the values at startMm, startMm + stepMm and so on.
  line(startMm, stepMm, out) {
    const { codes, smooth } = this;
    const { offset, step, to_index: rows, shape_xyz: [nx, ny, nz] } = this.layer;
    const turn = (vector) => rows.map((row) => row[0] * vector[0] + row[1] * vector[1] + row[2] * vector[2]);
    const [x0, y0, z0] = turn(startMm).map((index, axis) => index + rows[axis][3]);
    const [dx, dy, dz] = turn(stepMm);
    out.fill(this.layer.outside ?? offset);
    for (let n = 0; n < out.length; n++) {
      let x = x0 + n * dx, y = y0 + n * dy, z = z0 + n * dz;
      if (x < -0.5 || y < -0.5 || z < -0.5 || x >= nx - 0.5 || y >= ny - 0.5 || z >= nz - 0.5) continue;
      if (!smooth) {
        out[n] = codes[((x + 0.5) | 0) + nx * (((y + 0.5) | 0) + ny * ((z + 0.5) | 0))];
        continue;
      }
      if (x < 0) x = 0;
      if (y < 0) y = 0;
      if (z < 0) z = 0;
      const i = x | 0, j = y | 0, k = z | 0, u = x - i, v = y - j, w = z - k;
      const right = i < nx - 1 ? 1 : 0, down = j < ny - 1 ? nx : 0, up = k < nz - 1 ? nx * ny : 0;
      const a = i + nx * (j + ny * k), b = a + down, c = a + up, d = c + down;
      const lower = (codes[a] * (1 - u) + codes[a + right] * u) * (1 - v) + (codes[b] * (1 - u) + codes[b + right] * u) * v;
      const upper = (codes[c] * (1 - u) + codes[c + right] * u) * (1 - v) + (codes[d] * (1 - u) + codes[d + right] * u) * v;
      out[n] = offset + step * (lower * (1 - w) + upper * w);
    }
    return out;
  }

  // A picture of `width` by `height` samples, row by row.
  plane(cornerMm, rightMm, downMm, width, height) {
    const out = new Float32Array(width * height);
    for (let row = 0; row < height; row++) {
      this.line(along(cornerMm, downMm, row), rightMm, out.subarray(row * width, (row + 1) * width));
    }
    return out;
  }
}
