// What a reader does: the close-up of a chosen place with its tables, the search, and printing.

// The tables of a place. Each has a `caption`, `headers`, and `rows` of `cells` that may be `alarming`.
const FIRST_ROWS = 16;
const MAX_ROWS = 512;
const BLANK = ["", "–"];

function cableEnd(vertex, port, cage) {
  if (vertex < 0 || isAssumed(vertex)) return "wiring not described";
  const nic = !isSwitch(vertex) && endpoints.nic[vertex];
  const facts = [nic && `NIC ${nic}`, cage && `cage ${cage}`, rackOf(vertex) && `rack ${rackOf(vertex)}`].filter(Boolean);
  return [nameOf(vertex), port && `port ${port}`, facts.length && `(${facts.join(", ")})`].filter(Boolean).join(" ");
}

const BANDWIDTH_HEADERS = ["GB/s", "expected", "of expected", "of line rate"];
const bandwidthCells = (measured, expected, lineShare) => [
  threeDigits(measured),
  threeDigits(expected),
  percent(worthShowing(expected ? (measured ?? NaN) / expected : NaN, lineShare)),
  linePercent(lineShare),
];
const cellsOf = (parts, i) => bandwidthCells(parts.measured[i], parts.expected[i], parts.lineShare[i]);
const FINDING_WORDS = { fail: "fault", warn: "warning", waived: "fault, waived" };

// A finding on this one cable speaks for it. One in a pool, or of a weak node or switch, has no bandwidth of its own.
function cableRow(cable, chosen) {
  const ends = [
    cableEnd(cables.a[cable], cables.aPort[cable], cables.aCage[cable]),
    cableEnd(cables.b[cable], cables.bPort[cable], cables.bCage[cable]),
  ];
  const own = (findingsOfCable.get(cable) ?? []).map((i) => findings[i]);
  const finding = own.includes(chosen) ? chosen : own[0];
  const alarming = Boolean(finding) || cables.status[cable] >= SUSPECT;
  const row = (values, status) => ({ cells: [...ends, ...values, status], alarming });
  const none = bandwidthCells(NaN, NaN);
  if (finding) return row(bandwidthCells(finding.measured, finding.expected, finding.lineShare), `${finding.kind} ${FINDING_WORDS[finding.severity]}`);
  if (data.inspection) return row(none, "present");
  const inGroup = cables.status[cable] === WEAK || (cables.pooled[cable] && cables.status[cable] !== UNTESTED);
  if (inGroup) return row(none, `in a group that is ${STATUS_WORDS[cables.status[cable]]}`);
  return row(chosen || cables.pooled[cable] ? none : cellsOf(cables, cable), statusOf(cables, cable));
}

function cablesTable({ cables: members, finding }) {
  const rank = (cable) => (findingsOfCable.has(cable) ? WEAK + 1 : cables.status[cable]);
  const listed = [...members].sort((a, b) => rank(b) - rank(a));
  const pooled = !data.inspection && members.some((cable) => cables.pooled[cable] && !findingsOfCable.has(cable));
  const what = finding?.part === "uplinks" ? (data.inspection ? "The uplinks that are there" : "Its uplinks") : "Cables";
  return {
    caption: what + (pooled ? ". Cables that share their traffic have no bandwidth of their own" : ""),
    headers: ["from", "to", ...BANDWIDTH_HEADERS, "status"],
    rows: listed.slice(0, MAX_ROWS).map((cable) => cableRow(cable, finding)),
    total: members.length,
  };
}

function endpointsTable(members) {
  const rows = [...members].sort((a, b) => endpoints.status[b] - endpoints.status[a]).slice(0, MAX_ROWS).map((e) => ({
    cells: [cableEnd(e), cableEnd(endpoints.leaf[e]), ...cellsOf(endpoints, e), statusOf(endpoints, e)],
    alarming: endpoints.status[e] >= SUSPECT,
  }));
  const headers = ["endpoint", "to", ...BANDWIDTH_HEADERS, "status"];
  return { caption: "Endpoints, each over all its partners", headers, rows, total: members.length };
}

const offNetwork = (pair) => (staysInNode(pair) ? "inside the node" : pairs.overNvlink?.[pair] ? "over NVLink" : "");

function pairsTable(members, caption) {
  const elsewhere = members.some(offNetwork) ? "network" : "";
  const rows = members.slice(0, MAX_ROWS).map((pair) => ({
    cells: [
      nameOf(pairs.src[pair]),
      nameOf(pairs.dst[pair]),
      offNetwork(pair) || elsewhere,
      ...cellsOf(pairs, pair),
      statusOf(pairs, pair),
    ],
    alarming: isFaulty(pair),
  }));
  const omitted = pairs.omitted ? ` The run's best ${pairs.omitted} pairs are left out.` : "";
  const headers = ["sender", "receiver", "path", ...BANDWIDTH_HEADERS, "status"];
  return { caption: `${caption}: the lowest bandwidth in each direction.${omitted}`, headers, rows, total: members.length };
}

function tablesOf(place) {
  const { finding, cables: onCables, pairs: inPairs } = place;
  const uncabled = finding || place.isPair || onCables.length ? [] : place.endpoints;
  const caption = finding ? "The pairs that showed it" : place.isPair ? "This pair" : "Partners, worst first";
  return [
    ...(finding?.tables ?? []).map((table) => ({ ...table, kind: "own" })),
    { ...cablesTable(place), kind: "cables" },
    { ...endpointsTable(uncabled), kind: "endpoints" },
    { ...pairsTable(inPairs, caption), kind: "pairs" },
  ].filter((table) => table.rows.length);
}

// Every row is in sight, or a button says how many more there are. Columns with nothing in them are dropped.
function drawTable({ kind, caption, headers, rows, total = rows.length }) {
  const kept = range(headers.length).filter((column) => rows.some((row) => !BLANK.includes(row.cells[column])));
  const line = (tag, cells, className = "") => html("tr", { className }, ...kept.map((column) => html(tag, {}, cells[column])));
  const lines = (some) => some.map((row) => line("td", row.cells, row.alarming ? "alarming" : ""));
  const body = html("tbody", {}, ...lines(rows.slice(0, FIRST_ROWS)));
  const table = html("table", {}, html("caption", {}, caption), html("thead", {}, line("th", headers)), body);
  const frame = html("div", { className: `table ${kind}` }, table);
  if (rows.length > FIRST_ROWS) {
    const more = html("button", {}, total > rows.length ? `Show the worst ${rows.length} of ${total}` : `Show all ${total}`);
    more.onclick = () => {
      body.append(...lines(rows.slice(FIRST_ROWS)));
      more.replaceWith(total > rows.length ? `The worst ${rows.length} of ${total}.` : "");
    };
    frame.append(more);
  }
  return frame;
}

// The close-up of the place that the reader chose.
const MAX_LINKS = 12;
const closeup = document.getElementById("closeup");
const cards = [...document.querySelectorAll(".finding")];

function linksRow(heading, links) {
  if (!links.length) return "";
  const shown = links.slice(0, MAX_LINKS).map(([text, onclick]) => (onclick ? html("button", { onclick }, text) : html("span", {}, text)));
  const rest = links.length > MAX_LINKS ? "and more" : "";
  return html("div", { className: "bar links" }, html("span", { className: "quiet" }, heading), ...shown, rest);
}

function aboutFinding({ facts, summary, candidates }) {
  const linkTo = (name, place) => [name, place && (() => visit(place()))];
  return [
    html("p", { className: "about" }, facts ? html("b", {}, `${facts}. `) : "", summary),
    linksRow("Could be:", candidates.map((name) => linkTo(name, placeNamed(name)))),
  ];
}

function aboutPart(place) {
  const hosts = place.switches.length ? [] : [...new Set(place.endpoints.map((endpoint) => endpoints.node[endpoint]))];
  const others = hosts.filter((node) => nodes.name[node] !== place.label && endpointsOfNode.has(node));
  return [
    linksRow("Findings:", findingsAt(place).map((i) => [`${i + 1} · ${findings[i].label}`, () => chooseFinding(i)])),
    linksRow("Host:", others.map((node) => [nodes.name[node], () => visit(placeOfNode(node))])),
  ];
}

function showCloseup(place) {
  const tables = tablesOf(place).map(drawTable);
  closeup.replaceChildren(
    html("div", { className: "bar" }, html("h3", {}, place.label), html("button", { onclick: () => choose(null) }, "Close")),
    ...(place.finding ? aboutFinding(place.finding) : aboutPart(place)),
    ...(tables.length ? tables : [html("p", { className: "quiet" }, "It lies on no known cable.")]),
  );
}

function choose(place, card = null) {
  document.querySelector(".finding.chosen")?.classList.remove("chosen");
  card?.classList.add("chosen");
  closeup.hidden = !place;
  if (place) showCloseup(place);
  for (const follow of choiceFollowers) follow(place);
}

function visit(place) {
  choose(place);
  closeup.scrollIntoView({ block: "nearest" });
}

function chooseFinding(index) {
  const card = cards[index];
  choose(placeOfFinding(index), card);
  if (!card) return;
  card.open = true;
  card.scrollIntoView({ block: "nearest" });
}

function listenToFindings() {
  cards.forEach((card, index) => {
    card.querySelector("summary").addEventListener("click", (event) => {
      event.preventDefault();
      if (!card.classList.contains("chosen")) return chooseFinding(index);
      card.open = false;
      choose(null);
    });
  });
}

// Find a host or a switch by any part of its name.
const MAX_MATCHES = 10;

function listenToSearch() {
  const [input, list] = [document.getElementById("search"), document.getElementById("matches")];
  const parts = [
    ...[...endpointsOfNode.keys()].map((node) => ({ name: nodes.name[node], place: () => placeOfNode(node) })),
    ...[...vertexOfSwitch].map(([name, vertex]) => ({ name, place: () => placeOfSwitch(vertex) })),
  ];
  // What an audit finds absent is in no picture, but has findings.
  const absent = new Set(findings.flatMap((finding) => finding.names).filter((name) => !nodeByName.has(name) && !vertexOfSwitch.has(name)));
  for (const name of absent) parts.push({ name, place: () => ({ label: name, endpoints: [], switches: [], cables: [], pairs: [] }) });

  // A whole name wins over the longer ones that hold it. `node/rail` and `node.domain` find the node.
  function matches() {
    const query = input.value.trim().toLowerCase();
    const whole = [query, query.split("/")[0], query.split(/[./]/)[0]];
    const exact = parts.filter((part) => whole.includes(part.name.toLowerCase()));
    const partial = parts.filter((part) => part.name.toLowerCase().includes(query) && !exact.includes(part));
    return query ? [...exact, ...partial] : null;
  }

  function go(part) {
    list.replaceChildren();
    visit(part.place());
  }

  input.addEventListener("input", () => {
    const found = matches();
    const buttons = (found ?? []).slice(0, MAX_MATCHES).map((part) => html("button", { onclick: () => go(part) }, part.name));
    list.replaceChildren(...buttons);
    if (found?.length === 0) list.append(html("p", { className: "quiet" }, "No host or switch has that name."));
    if (found?.length > MAX_MATCHES) list.append(html("p", { className: "quiet" }, `and ${found.length - MAX_MATCHES} more`));
    choose(found?.length === 1 ? found[0].place() : null);
  });
  input.addEventListener("keydown", (event) => {
    const [first] = event.key === "Enter" ? (matches() ?? []) : [];
    if (first) go(first);
  });
  document.addEventListener("click", (event) => event.target === input || list.replaceChildren());
}

// Draw the pictures that this report has, at the width that the page gives each.
const MIN_WIDTH = 560;
const PAPER_WIDTH = 680; // A4 less its margins, in CSS pixels; Letter is a little wider
const PICTURES = {
  fabric: (parent, width) => new FabricPicture(parent, width),
  heatmap: drawHeatmap,
  matrix: (parent, width) => new PairMatrix(parent, width),
  spread: drawSpread,
  curves: drawCurves,
  timeline: drawTimeline,
};

function drawPictures(widthOf) {
  const frames = Object.entries(PICTURES)
    .map(([name, draw]) => ({ draw, parent: document.querySelector(`#${name} .picture`) }))
    .filter(({ parent }) => parent)
    .map((frame) => ({ ...frame, width: widthOf(frame.parent) }));
  choiceFollowers = [];
  for (const { draw, parent, width } of frames) {
    parent.replaceChildren();
    draw(parent, width);
  }
}

const widthOnScreen = (parent) => Math.max(parent.clientWidth, MIN_WIDTH);
drawPictures(widthOnScreen);

listenToFindings();
listenToSearch();
if (cards.length === 1) cards[0].open = true;

// Paper cannot be clicked: show all the evidence, and no choice. Pictures that were only shrunk could not be read.
let folded = [];
addEventListener("beforeprint", () => {
  choose(null);
  drawPictures(() => PAPER_WIDTH);
  document.getElementById("printed").textContent = `printed ${new Date().toISOString().slice(0, 10)}`;
  folded = cards.filter((card) => !card.open);
  for (const card of folded) card.open = true;
});
addEventListener("afterprint", () => {
  for (const card of folded) card.open = false;
  drawPictures(widthOnScreen);
});
document.body.dataset.ready = "true";
