// Displays a patch, or two consecutive views of a point and its position on the slide.
const DEFAULT_ZOOM_LEVEL = 1; // the index of the left view; 0 has the scan's full resolution
const isPatchBatch = "patch" in batch.crops[questions[0].slide];
const formatPercent = (fraction) => `${100 * fraction}%`;

let zoomLevel = DEFAULT_ZOOM_LEVEL;

// Shows the images of `question`, after zooming out by `zoomStep` views.
function showViews(question, zoomStep = 0) {
  const crops = batch.crops[question.slide];
  if (isPatchBatch) {
    getElement("patch").src = crops.patch;
    return;
  }
  const views = [...crops.views[`${question.x},${question.y}`], ...(crops.overview?.image ? [crops.overview] : [])];
  const maxLevel = views.length - 2;
  zoomLevel = Math.max(0, Math.min(zoomLevel + zoomStep, maxLevel));
  const [closeView, wideView] = views.slice(zoomLevel);
  showView(getElement("close-view"), closeView, question);
  showView(getElement("wide-view"), wideView, question, closeView);
  getElement("close-view").classList.toggle("full-resolution", zoomLevel === 0);
  getElement("overview").hidden = !crops.overview;
  if (crops.overview) showView(getElement("overview"), crops.overview, question);
  getElement("zoom-in").disabled = zoomLevel === 0;
  getElement("zoom-out").disabled = zoomLevel === maxLevel;
}

// Fits `view` into the square `figure`, and marks the box of `innerView`, or else the point.
function showView(figure, view, question, innerView) {
  const { mpp, aspect } = batch.crops[question.slide];
  const [left, top, width, height] = view.box;
  const extent = Math.max(width, height * aspect);
  const setPosition = (selector, x, y) =>
    Object.assign(figure.querySelector(selector).style, { left: formatPercent((x - left) / width), top: formatPercent((y - top) / height) });
  const setSize = (selector, x, y) =>
    Object.assign(figure.querySelector(selector).style, { width: formatPercent(x), height: formatPercent(y) });

  Object.assign(figure.querySelector("img"), { src: view.image, hidden: !view.image });
  setSize(".image", width / extent, (height * aspect) / extent);
  setPosition(".crosshair", question.x + 0.5, question.y + 0.5);
  if (innerView) {
    const [innerLeft, innerTop, innerWidth, innerHeight] = innerView.box;
    setPosition(".frame", innerLeft, innerTop);
    setSize(".frame", innerWidth / width, innerHeight / height);
  }
  showScaleBar(figure.querySelector(".scale"), extent * mpp);
}

function showScaleBar(bar, microns) {
  bar.hidden = !microns;
  if (!microns) return;
  const decade = 10 ** Math.floor(Math.log10(microns / 3));
  const length = decade * [5, 2, 1].find((step) => step * decade <= microns / 3);
  bar.style.width = formatPercent(length / microns);
  bar.textContent = length < 1000 ? `${length} µm` : `${length / 1000} mm`;
}

function setMarkerHidden(isHidden) {
  document.body.classList.toggle("marker-hidden", isHidden);
}

for (const figure of document.querySelectorAll("figure")) {
  figure.append(getElement("view-template").content.cloneNode(true));
  figure.addEventListener("pointerdown", () => setMarkerHidden(true));
}
for (const eventType of ["pointerup", "pointercancel", "keyup", "blur"]) {
  addEventListener(eventType, () => setMarkerHidden(false));
}
document.body.classList.toggle("patches", isPatchBatch);
