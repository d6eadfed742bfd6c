// The columns of a timeline or flame graph, as render/html/boxes.py packs them.

/** The first position in [low, high) where `isPast` holds, given that it then holds on. */
export function bisect(low, high, isPast) {
  let [first, last] = [low, high];
  while (first < last) {
    const middle = (first + last) >>> 1;
    if (isPast(middle)) last = middle;
    else first = middle + 1;
  }
  return first;
}

export class BoxSet {
  static async unpack(data) {
    const text = atob(data.packed);
    const bytes = new Uint8Array(text.length);
    for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
    const inflated = new Response(bytes).body.pipeThrough(new DecompressionStream("deflate"));
    return new BoxSet(data, await new Response(inflated).arrayBuffer());
  }

  constructor(data, buffer) {
    Object.assign(this, data);
    let offset = 0;
    const take = (Type) => {
      const column = new Type(buffer, offset, data.length);
      offset += column.byteLength;
      return column;
    };
    this.start = take(Float64Array);
    this.duration = take(Float64Array);
    this.name = take(Int32Array);
    this.detail = take(Int32Array);
    this.launcher = take(Int32Array);
    this.category = take(Uint8Array);
    this.extent = 1;
    for (let box = 0; box < data.length; box++) {
      if (box) this.start[box] += this.start[box - 1];
      this.extent = Math.max(this.extent, this.end(box));
    }
    // Within a row, boxes are in order and do not overlap, so both their ends can be bisected.
    this.all = Int32Array.from(this.start, (_, box) => box);
    let first = 0;
    this.rows = data.tracks.flatMap((track) =>
      track.rowSizes.map((size) => {
        first += size;
        return { track, boxes: this.all.subarray(first - size, first), past: first };
      }),
    );
  }

  end(box) {
    return this.start[box] + this.duration[box];
  }

  label(box) {
    return this.labels[this.name[box]] ?? this.names[this.name[box]];
  }

  rowIndexOf(box) {
    return bisect(0, this.rows.length, (row) => this.rows[row].past > box);
  }

  rowOf(box) {
    return this.rows[this.rowIndexOf(box)];
  }

  /** The box of a row that is nearest to a time, and how far from it. */
  nearest(row, time) {
    const next = bisect(0, row.boxes.length, (at) => this.end(row.boxes[at]) >= time);
    return [...row.boxes.subarray(Math.max(next - 1, 0), next + 1)]
      .map((box) => ({ box, distance: Math.max(this.start[box] - time, time - this.end(box), 0) }))
      .sort((a, b) => a.distance - b.distance)[0];
  }

  /** The boxes whose name holds `query`, by time; each row remembers its own. */
  find(query) {
    const wanted = this.names.map((name) => name.toLowerCase().includes(query));
    const isWanted = (box) => wanted[this.name[box]];
    for (const row of this.rows) row.found = query ? row.boxes.filter(isWanted) : null;
    if (!query) return [];
    return this.all.filter(isWanted).sort((a, b) => this.start[a] - this.start[b]);
  }

  launchedBy(box) {
    return this.all.filter((other) => this.launcher[other] === box);
  }
}
