// Selection, the details of a node, and the search. Names reach the page only through textContent.

const CHIPS_SHOWN = 12;
const data = JSON.parse(document.getElementById("data").textContent);
const search = document.getElementById("search");
const all = (selector, parent = document) => [...parent.querySelectorAll(selector)];
const maps = all(".view").map((panel, index) => {
  const view = data.views[index];
  return new GraphMap(panel, view, data.graphs[view.graph], (node) => select(node.origin || node.name, node));
});

function add(parent, tag, className, text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent: text }));
}

// Turns `commands` into code and web addresses into links.
function enrich(element) {
  const pieces = element.textContent.split(/(`[^`]+`|https:\/\/[^\s;,"'<>)]+)/);
  if (pieces.length === 1) return;
  element.replaceChildren();
  pieces.forEach((piece, index) => {
    if (index % 2 === 0) element.append(piece);
    else if (piece.startsWith("`")) add(element, "code", "", piece.slice(1, -1));
    else {
      const [host, ...path] = piece.split("/").slice(2).filter(Boolean);
      const text = path.length > 2 ? `${host}/…/${path.at(-1)}` : [host, ...path].join("/");
      Object.assign(add(element, "a", "", text), { href: piece, title: piece, target: "_blank", rel: "noreferrer" });
    }
  });
}

function addLine(parent, label, text, isProse = false) {
  const line = add(parent, "p", "line");
  add(line, "span", "label", label);
  const content = add(line, "span", "text", text);
  if (isProse) enrich(content);
  return content;
}

function describe(parent, map, node) {
  const article = add(parent, "article", "");
  add(article, "h2", "", `${node.name} (${node.op})`);
  const place = stateName(node.state) + (node.partition === null || node.state === "gpu" ? "" : `, partition ${node.partition}`);
  addLine(article, maps.length > 1 ? map.title : map.stateLabel, place);
  if (node.origin) addLine(article, "replaces", node.origin);
  for (const [label, tensors] of [["in", node.inputs], ["out", node.outputs]]) {
    tensors.slice(0, CHIPS_SHOWN).forEach(({ name, type, shape, role }, index) => {
      const line = addLine(article, index ? "" : label, `${shape} ${type}${role === "constant" ? " constant" : ""} `);
      add(line, "span", "faint", name);
    });
  }
  for (const [label, text] of node.facts) addLine(article, label, text);
  for (const [[, title, tone], ...lines] of node.findings.map((number) => data.findings[number])) {
    add(article, "h2", tone, title);
    for (const [label, text] of lines) addLine(article, label, text, true);
  }
}

// Selects the node of that name in every map, with the nodes that a rewrite made of it.
function select(name, clicked) {
  const details = document.getElementById("details");
  const shown = [];
  for (const map of maps) {
    const nodes = map.nodes.filter((node) => node.name === name || node.origin === name);
    nodes.sort((a, b) => (b === clicked) - (a === clicked));
    map.select(nodes);
    for (const node of nodes.slice(0, CHIPS_SHOWN)) shown[node === clicked ? "unshift" : "push"]([map, node]);
  }
  details.replaceChildren();
  for (const [map, node] of shown) describe(details, map, node);
  if (!shown.length) add(details, "p", "faint", `${name} is a constant or part of its neighbour, and is not drawn.`);
  details.scrollTop = 0;
}

function jumpTo(name) {
  select(name);
  document.getElementById("maps").scrollIntoView({ block: "nearest" });
}

function showChips(holder, names, limit = CHIPS_SHOWN) {
  holder.replaceChildren();
  for (const name of names.slice(0, limit)) add(holder, "button", "", name).onclick = () => jumpTo(name);
  if (names.length > limit) {
    add(holder, "button", "", `and ${names.length - limit} more`).onclick = () => showChips(holder, names, limit * 8);
  }
}

const cards = all(".card").map((element) => ({
  element,
  text: element.textContent.toLowerCase(),
  lists: all("[data-nodes]", element).map((holder) => [holder, JSON.parse(holder.dataset.nodes)]),
}));

function filter() {
  const query = search.value.trim().toLowerCase();
  const kinds = all('.filter[aria-pressed="true"]').map((button) => button.dataset.kind);
  const matches = (text) => text.toLowerCase().includes(query);
  for (const { element, text, lists } of cards) {
    const isFound = text.includes(query) || lists.some(([, names]) => names.some(matches));
    element.hidden = !isFound || (kinds.length > 0 && !kinds.includes(element.dataset.kind));
    const rows = all(query ? "tbody tr" : "tr[hidden]", element);
    const fitting = new Set(rows.filter((row) => matches(row.textContent)));
    for (const row of rows) row.hidden = fitting.size > 0 && !fitting.has(row);
    for (const [holder, names] of maps.length ? lists : []) {
      showChips(holder, names.some(matches) ? names.filter(matches) : names);
    }
  }
  const found = maps.flatMap((map) => map.nodes.filter((node) => query && (matches(node.name) || matches(node.op))));
  showChips(document.getElementById("matches"), [...new Set(found.map((node) => node.name))]);
  document.getElementById("nothing").hidden = !cards.length || cards.some((card) => !card.element.hidden);
}

search.oninput = filter;
for (const button of all(".filter")) {
  button.onclick = () => {
    button.setAttribute("aria-pressed", button.getAttribute("aria-pressed") !== "true");
    filter();
  };
}
for (const dot of all("[data-node]")) dot.onclick = () => jumpTo(dot.dataset.node);
all(".text").forEach(enrich);
filter();
const worst = maps.map((map) => map.marked[0]).find(Boolean);
if (worst) select(worst.origin || worst.name, worst);
else for (const map of maps) map.render();
