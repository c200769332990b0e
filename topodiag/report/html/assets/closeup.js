// The reader's choice: a place, with its `label`, `endpoints`, `switches` and `cables`.
const MAX_CLOSEUP_ROWS = 128;
const closeup = document.getElementById("closeup");
const cards = [...document.querySelectorAll(".finding")];

function placeOfFinding(index) {
  const finding = findings[index];
  const named = finding.kind === "switch" || finding.kind === "uplinks" || !finding.endpoints.length;
  const vertex = vertexOfSwitch.get(finding.target) ?? vertexOfSwitch.get(finding.target.replace(/:[^:]*$/, ""));
  return {
    ...finding,
    label: `${index + 1} · ${finding.label}`,
    endpoints: [...finding.endpoints],
    cables: [...finding.cables],
    switches: named && vertex !== undefined ? [vertex] : [],
  };
}

function placeOfEndpoints(label, members) {
  return { label, endpoints: members, switches: [], cables: cablesAt(members) };
}

const placeOfNode = (node) => placeOfEndpoints(nodes.name[node], endpointsOfNode.get(node));

function placeOfSwitch(vertex) {
  const members = endpointsOfLeaf.get(vertex) ?? [];
  return { label: nameOf(vertex), endpoints: members, switches: [vertex], cables: cablesAt([vertex]) };
}

function endpointTarget(endpoint) {
  return {
    describe: () => `${nameOf(endpoint)} on ${nameOf(endpoints.leaf[endpoint])}\n${describe(endpoints, endpoint)}`,
    choose: () => visit(placeOfNode(endpoints.node[endpoint])),
  };
}

function cableEnd(vertex, port) {
  if (isSwitch(vertex) && switches.assumed[vertex - nEndpoints]) return "wiring not described";
  return [nameOf(vertex), port && `port ${port}`, rackOf(vertex) && `rack ${rackOf(vertex)}`].filter(Boolean).join(", ");
}

function closeupRow(parts, i, ...ends) {
  const cells = [...ends, figure(parts.measured[i]), figure(parts.expected[i]), STATUS_WORDS[parts.status[i]]];
  return html("tr", { className: parts.status[i] >= SUSPECT ? "alarming" : "" }, ...cells.map((text) => html("td", {}, text)));
}

function showCloseup(place) {
  const onCables = place.cables.length > 0;
  const [parts, members] = onCables ? [cables, place.cables] : [endpoints, place.endpoints];
  const listed = [...members].sort((a, b) => parts.status[b] - parts.status[a]).slice(0, MAX_CLOSEUP_ROWS);
  const rows = listed.map((i) =>
    onCables
      ? closeupRow(parts, i, cableEnd(cables.a[i], cables.aPort[i]), cableEnd(cables.b[i], cables.bPort[i]))
      : closeupRow(parts, i, cableEnd(i), nameOf(endpoints.leaf[i])),
  );
  const headers = ["from", "to", "GB/s", "expected", "status"].map((text) => html("th", {}, text));
  const table = html("table", {}, html("thead", {}, html("tr", {}, ...headers)), html("tbody", {}, ...rows));
  const rest = members.length > listed.length ? `The worst ${listed.length} of ${members.length}.` : "";
  closeup.replaceChildren(
    html("div", { className: "bar" }, html("h3", {}, place.label), html("button", { onclick: () => choose(null) }, "Close")),
    rows.length ? html("div", { className: "table" }, table) : "It lies on no known cable.",
    rest,
  );
}

function choose(place, card = null) {
  document.querySelector(".finding.chosen")?.classList.remove("chosen");
  card?.classList.add("chosen");
  closeup.hidden = !place;
  if (place) showCloseup(place);
  document.dispatchEvent(new CustomEvent("choice", { detail: place }));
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
