// Draw the pictures that this report has, at the width that the page gives each.
const MIN_WIDTH = 560;
const PICTURES = {
  fabric: (parent, width) => new FabricPicture(parent, width),
  heatmap: drawHeatmap,
  matrix: drawMatrix,
  spread: drawSpread,
  curves: drawCurves,
  timeline: drawTimeline,
};

const frames = Object.entries(PICTURES)
  .map(([name, draw]) => ({ draw, parent: document.querySelector(`#${name} .picture`) }))
  .filter(({ parent }) => parent)
  .map((frame) => ({ ...frame, width: Math.max(frame.parent.clientWidth, MIN_WIDTH) }));
for (const { draw, parent, width } of frames) draw(parent, width);

listenToFindings();
listenToSearch();
if (cards.length === 1) cards[0].open = true;

// Paper cannot be clicked: show all the evidence, and no choice.
let folded = [];
addEventListener("beforeprint", () => {
  choose(null);
  folded = cards.filter((card) => !card.open);
  for (const card of folded) card.open = true;
});
addEventListener("afterprint", () => {
  for (const card of folded) card.open = false;
});
document.body.dataset.ready = "true";
