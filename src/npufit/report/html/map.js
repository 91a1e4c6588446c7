"use strict";
// One map of a graph. Findings and their neighbours are drawn out, and each run of other operators is one box.

const BOX = { width: 168, height: 40, gapX: 18, gapY: 22, lane: 4 };
const MOST_DRAWN_OUT = 40; // findings; a click on the strip or on a finding draws out any other
const MOST_GROUPS = 120; // beyond it, a group may mix placements
const SMALL_GRAPH = 9;
const OPENED_AT_ONCE = 12;
const MARKS = ["wrong-result", "crash", "fallback", "caution", "accepted"];
const STATES = { npu: "NPU", cpu: "CPU", gpu: "GPU", ok: "within noise", unjudged: "not judged", unsure: "wrong, unless computed in 8 bits" };

const stateName = (state) => STATES[state] ?? state;
const shorten = (text, length) => (text.length > length ? `…${text.slice(1 - length)}` : text);

function tally(values) {
  const counts = new Map();
  for (const value of values) counts.set(value, (counts.get(value) ?? 0) + 1);
  return [...counts].sort((a, b) => b[1] - a[1]);
}

function draw(parent, tag, attributes, text = "") {
  const element = document.createElementNS(parent.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return parent.appendChild(element);
}

class GraphMap {
  constructor(panel, view, graph, onSelect) {
    Object.assign(this, { panel, onSelect, title: view.title, stateLabel: view.stateLabel });
    Object.assign(this, { open: new Set(), selected: new Set() });
    this.tensors = graph.tensors.map(([name, type, shape, role]) => ({ name, type, shape, role, readers: [] }));
    this.nodes = graph.nodes.map(([name, op, origin, reads, writes], index) => {
      const [state, partition, mark, facts, findings] = view.verdicts[index];
      const [inputs, outputs] = [reads, writes].map((numbers) => numbers.map((number) => this.tensors[number]));
      const node = { index, name, op, origin, inputs, outputs, state, partition, mark, facts, findings };
      for (const tensor of inputs) tensor.readers.push(node);
      for (const tensor of outputs) tensor.writer = node;
      return node;
    });
    const marked = this.nodes.filter((node) => node.mark || node.origin);
    const rank = (node) => (node.mark ? MARKS.indexOf(node.mark) : MARKS.length);
    this.marked = marked.sort((a, b) => rank(a) - rank(b));
    for (const node of this.nodes.length <= SMALL_GRAPH ? this.nodes : marked.slice(0, MOST_DRAWN_OUT)) this.drawOut(node);

    const strip = panel.querySelector("canvas");
    strip.onclick = (event) => this.nodes.length && onSelect(this.near(event.offsetX / strip.clientWidth));
    new ResizeObserver(() => this.paintStrip(strip)).observe(strip);
  }

  drawOut(node) {
    const before = node.inputs.filter((tensor) => tensor.writer).map((tensor) => tensor.writer);
    const after = node.outputs.flatMap((tensor) => tensor.readers);
    for (const one of [node, ...before.slice(0, 4), ...after.slice(0, 4)]) this.open.add(one);
  }

  // A finding is narrower than a pixel in a large graph, so a click snaps to one nearby.
  near(share) {
    const index = Math.min(Math.floor(share * this.nodes.length), this.nodes.length - 1);
    return this.marked.find((node) => Math.abs(node.index - index) < this.nodes.length / 200) ?? this.nodes[index];
  }

  select(nodes) {
    this.selected = new Set(nodes);
    for (const node of nodes.slice(0, MOST_DRAWN_OUT)) this.drawOut(node);
    this.render();
    const box = this.boxes.find((one) => one.node && one.node === nodes[0]);
    const scroll = this.panel.querySelector(".scroll");
    if (!box) return;
    const isInSight = box.y > scroll.scrollTop && box.y + BOX.height < scroll.scrollTop + scroll.clientHeight;
    scroll.scrollTo(box.x - scroll.clientWidth / 2, isInSight ? scroll.scrollTop : box.y - scroll.clientHeight / 2);
  }

  paintStrip(canvas) {
    canvas.width = canvas.clientWidth;
    const context = canvas.getContext("2d");
    const step = canvas.width / this.nodes.length;
    const colours = new Map();
    const paint = (node, state, top, height) => {
      if (!colours.has(state)) {
        canvas.className = state;
        colours.set(state, getComputedStyle(canvas).getPropertyValue("--hue"));
      }
      context.fillStyle = colours.get(state);
      context.fillRect(Math.floor(node.index * step), top, Math.ceil(step) - (step > 6 ? 2 : 0), height);
    };
    for (const node of this.nodes) paint(node, node.state, 8, 18);
    for (const node of this.nodes) {
      if (node.state === "cpu") paint(node, "cpu", 8, 18);
      if (node.mark === "wrong-result" || node.mark === "crash") paint(node, "wrong", 0, 26);
    }
  }

  // Runs in running order, so that no group depends on a box that depends on it.
  grouped(mayMix) {
    const boxes = [];
    for (const node of this.nodes) {
      const last = boxes.at(-1);
      const first = last?.members.find((one) => one.state !== "folded");
      const isAlike = !first || node.state === "folded" || (first.state === node.state && first.partition === node.partition);
      if (!this.open.has(node) && last && !last.isOpen && (mayMix || isAlike)) last.members.push(node);
      else boxes.push({ members: [node], isOpen: this.open.has(node) });
    }
    for (const box of boxes) box.node = box.members.length === 1 ? box.members[0] : null;
    return boxes;
  }

  // Adds the model's inputs and outputs, and gives each box its sources and its row.
  connected(groups) {
    const boxOf = new Map(groups.flatMap((box) => box.members.map((node) => [node, box])));
    const boxes = [];
    for (const box of groups) {
      const read = box.members.flatMap((node) => node.inputs);
      const fresh = [...new Set(read.filter((tensor) => tensor.role === "input" && !boxOf.has(tensor)))];
      const known = read.map((tensor) => boxOf.get(tensor.writer ?? tensor)).filter((one) => one && one !== box);
      box.sources = new Set(known);
      box.row = [...box.sources].reduce((row, source) => Math.max(row, source.row + 1), fresh.length ? 1 : 0);
      for (const tensor of fresh) {
        const end = { tensor, row: box.row - 1, sources: [] };
        boxOf.set(tensor, end);
        box.sources.add(end);
        boxes.push(end);
      }
      boxes.push(box);
      for (const tensor of box.members.flatMap((node) => node.outputs)) {
        if (tensor.role === "output") boxes.push({ tensor, row: box.row + 1, sources: [box] });
      }
    }
    return boxes;
  }

  // An edge that skips rows gets a narrow lane in each. Every slot stands near its sources, yet within sight.
  placed(boxes) {
    const rows = [];
    const put = (slot) => (rows[slot.row] ??= []).push(slot) && slot;
    for (const box of boxes) {
      Object.assign(put(box), { width: BOX.width, tail: [box] });
      box.above = [...box.sources].map((source) => {
        for (let row = source.row + source.tail.length; row < box.row; row++) {
          source.tail.push(put({ row, width: BOX.lane, above: [source.tail.at(-1)] }));
        }
        return source.tail[box.row - 1 - source.row];
      });
    }
    const mean = (values) => values.reduce((sum, value) => sum + value, 0) / values.length;
    rows.forEach((row, index) => {
      for (const slot of row) slot.wish = slot.above.length ? mean(slot.above.map((one) => one.x)) : 1;
      row.sort((a, b) => a.wish - b.wish);
      let right = -Infinity;
      for (const slot of row) {
        slot.x = Math.max(Math.min(Math.max(slot.wish, -BOX.width), BOX.width), right + slot.width / 2);
        slot.y = 12 + index * (BOX.height + BOX.gapY);
        right = slot.x + slot.width / 2 + (slot.width === BOX.lane ? BOX.gapX / 2 : BOX.gapX);
      }
      const solid = row.filter((slot) => slot.width === BOX.width);
      const shift = mean((solid.length ? solid : row).map((slot) => slot.x));
      for (const slot of row) slot.x -= shift;
    });
    return rows.flat();
  }

  render() {
    let groups = this.grouped(false);
    if (groups.filter((box) => !box.isOpen).length > MOST_GROUPS) groups = this.grouped(true);
    this.boxes = this.connected(groups);
    const slots = this.placed(this.boxes);
    const extreme = (measure) => slots.reduce((most, slot) => Math.max(most, measure(slot)), 0);
    const left = extreme((slot) => slot.width / 2 - slot.x) + 12;
    for (const slot of slots) slot.x += left;
    const svg = this.panel.querySelector("svg");
    svg.replaceChildren();
    svg.setAttribute("width", extreme((slot) => slot.x + slot.width / 2) + 12);
    svg.setAttribute("height", extreme((slot) => slot.y) + BOX.height + 12);
    const curves = slots.flatMap((slot) =>
      slot.above.map(({ x, y }) => {
        const middle = slot.y - BOX.gapY / 2;
        return `M${x} ${y}v${BOX.height}C${x} ${middle} ${slot.x} ${middle} ${slot.x} ${slot.y}`;
      }),
    );
    draw(svg, "path", { class: "edge", d: curves.join("") });
    for (const box of this.boxes) this.drawBox(svg, box);
  }

  drawBox(svg, box) {
    const { node, tensor, members } = box;
    const [title, subtitle, classes] = tensor
      ? [shorten(tensor.name, 18), shorten(tensor.shape, 24), ["end"]]
      : node
        ? [shorten(node.op, 20), shorten(node.name, 24), [node.state, node.mark, node.origin && "new"]]
        : describeGroup(members);
    if (this.selected.has(node)) classes.push("selected");
    const group = draw(svg, "g", { class: `box ${classes.join(" ")}`, transform: `translate(${box.x} ${box.y})` });
    const frame = { x: -BOX.width / 2, width: BOX.width, height: BOX.height, rx: tensor ? 20 : 6 };
    if (!tensor && !node) draw(group, "rect", { ...frame, x: frame.x + 4, y: 4 });
    draw(group, "rect", { ...frame, class: "back" });
    draw(group, "rect", frame);
    draw(group, "text", { y: 17, class: "title" }, title);
    draw(group, "text", { y: 32 }, subtitle);
    draw(group, "title", {}, (tensor ?? node)?.name ?? "Click to open");
    if (tensor) return;
    if (members.some((one) => one.mark)) {
      draw(group, "circle", { cx: BOX.width / 2 - 2, cy: 2, r: 9 });
      draw(group, "text", { x: BOX.width / 2 - 2, y: 6, class: "badge" }, "!");
    }
    group.setAttribute("tabindex", 0);
    group.onkeydown = (event) => event.key === "Enter" && group.onclick();
    group.onclick = () => {
      if (node) return this.onSelect(node);
      for (const one of members.slice(0, OPENED_AT_ONCE)) this.open.add(one);
      this.render();
    };
  }
}

function describeGroup(members) {
  const working = members.filter((node) => node.state !== "folded");
  const states = tally((working.length ? working : members).map((node) => node.state));
  const partitions = new Set(working.map((node) => node.partition));
  const [[state], [partition]] = [states[0], [...partitions]];
  const isMixed = states.length > 1 || partitions.size > 1;
  const where = partition === null || partition === undefined || state !== "npu" ? stateName(state) : `NPU partition ${partition}`;
  const shares = states.slice(0, 2).map(([one, number]) => `${number} ${stateName(one)}`);
  return [`${members.length} operators`, isMixed ? shares.join(", ") : where, ["group", states.length > 1 ? "mixed" : state]];
}
