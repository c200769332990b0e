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

const figureCells = (measured, expected) => [figure(measured), figure(expected), percent(expected ? (measured ?? NaN) / expected : NaN)];

// A finding on this one cable speaks for it. One in a pool, or of a weak node or switch, has no figure of its own.
function cableRow(cable, chosen) {
  const ends = [
    cableEnd(cables.a[cable], cables.aPort[cable], cables.aCage[cable]),
    cableEnd(cables.b[cable], cables.bPort[cable], cables.bCage[cable]),
  ];
  const own = (findingsOfCable.get(cable) ?? []).map((i) => findings[i]);
  const finding = own.includes(chosen) ? chosen : own[0];
  const alarming = Boolean(finding) || cables.status[cable] >= SUSPECT;
  const row = (figures, status) => ({ cells: [...ends, ...figures, status], alarming });
  const none = figureCells(NaN, NaN);
  if (finding) return row(figureCells(finding.measured, finding.expected), `${finding.kind} ${finding.severity === "fail" ? "fault" : "warning"}`);
  if (data.inspection) return row(none, "present");
  const inGroup = cables.status[cable] === WEAK || (cables.pooled[cable] && cables.status[cable] !== UNTESTED);
  if (inGroup) return row(none, `in a group that is ${STATUS_WORDS[cables.status[cable]]}`);
  return row(chosen ? none : figureCells(cables.measured[cable], cables.expected[cable]), statusOf(cables, cable));
}

function cablesTable({ cables: members, finding }) {
  const rank = (cable) => (findingsOfCable.has(cable) ? WEAK + 1 : cables.status[cable]);
  const listed = [...members].sort((a, b) => rank(b) - rank(a));
  const pooled = !data.inspection && members.some((cable) => cables.pooled[cable] && !findingsOfCable.has(cable));
  const what = finding?.kind === "uplinks" ? (data.inspection ? "The uplinks that are there" : "Its uplinks") : "Cables";
  return {
    caption: what + (pooled ? ". Cables that share their traffic have no figure of their own" : ""),
    headers: ["from", "to", "GB/s", "expected", "share", "status"],
    rows: listed.slice(0, MAX_ROWS).map((cable) => cableRow(cable, finding)),
    total: members.length,
  };
}

function endpointsTable(members) {
  const rows = [...members].sort((a, b) => endpoints.status[b] - endpoints.status[a]).slice(0, MAX_ROWS).map((e) => ({
    cells: [cableEnd(e), cableEnd(endpoints.leaf[e]), ...figureCells(endpoints.measured[e], endpoints.expected[e]), statusOf(endpoints, e)],
    alarming: endpoints.status[e] >= SUSPECT,
  }));
  const headers = ["endpoint", "to", "GB/s", "expected", "share", "status"];
  return { caption: "Endpoints, each over all its partners", headers, rows, total: members.length };
}

function pairsTable(members, caption) {
  const elsewhere = members.some(staysInNode) ? "network" : "";
  const rows = members.slice(0, MAX_ROWS).map((pair) => ({
    cells: [
      nameOf(pairs.src[pair]),
      nameOf(pairs.dst[pair]),
      staysInNode(pair) ? "inside the node" : elsewhere,
      ...figureCells(pairs.measured[pair], pairs.expected[pair]),
      linePercent(pairs.lineShare[pair]),
      statusOf(pairs, pair),
    ],
    alarming: isFaulty(pair),
  }));
  const omitted = pairs.omitted ? ` The run's best ${pairs.omitted} pairs are left out.` : "";
  const headers = ["sender", "receiver", "path", "GB/s", "expected", "share", "of line rate", "status"];
  return { caption: `${caption}: the lowest figure in each direction.${omitted}`, headers, rows, total: members.length };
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
