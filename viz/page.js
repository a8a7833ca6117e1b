// Pans, zooms, and shows or hides what the page already holds. It never makes markup out of text.
"use strict";

const viewport = document.getElementById("viewport");
const canvas = document.getElementById("canvas");
const view = { x: 0, y: 0, scale: 1 };
const DRAG_PIXELS = 4; // a press that moves less than this is a click
let press = null;

function moveTo(x, y, scale) {
  Object.assign(view, { x, y, scale });
  canvas.style.transform = `translate(${x}px, ${y}px) scale(${scale})`;
}

// Keeps the point (x, y) of the viewport still.
function zoom(factor, x = viewport.clientWidth / 2, y = viewport.clientHeight / 2) {
  const scale = Math.min(8, Math.max(0.01, view.scale * factor));
  const ratio = scale / view.scale;
  moveTo(x - (x - view.x) * ratio, y - (y - view.y) * ratio, scale);
}

// Shows the whole picture, or only its top if the whole would be smaller than `readable`.
function fit(readable = 0) {
  const byHeight = Math.max(readable, viewport.clientHeight / canvas.offsetHeight);
  const scale = Math.min(1, viewport.clientWidth / canvas.offsetWidth, byHeight);
  moveTo((viewport.clientWidth - canvas.offsetWidth * scale) / 2, 0, scale);
}

function showDetail(detail) {
  for (const picture of canvas.children) picture.hidden = picture.dataset.detail !== detail;
  for (const button of document.querySelectorAll("button[data-detail]")) {
    button.setAttribute("aria-pressed", button.dataset.detail === detail);
  }
  fit(0.75);
}

// `name` is "summary", a partition ("g0p2") or one of its steps ("g0p2s5").
function showPanel(name) {
  const id = name.replace(/s\d+$/, "");
  for (const section of document.querySelectorAll("aside > section")) section.hidden = section.id !== id;
  for (const shape of canvas.querySelectorAll("g")) shape.classList.toggle("selected", panelOf(shape) === name);
  document.querySelector("aside").scrollTop = 0;
  for (const use of document.querySelectorAll("[data-step]")) {
    if (!use.classList.toggle("selected", use.dataset.step === name)) continue;
    use.parentNode.open = true;
    use.parentNode.scrollIntoView();
    use.scrollIntoView({ block: "nearest" });
  }
}

function panelOf(element) {
  return element.getAttribute("class")?.match(/opens_(\w+)/)?.[1];
}

viewport.addEventListener("wheel", (event) => {
  event.preventDefault();
  const { left, top } = viewport.getBoundingClientRect();
  zoom(Math.exp(-event.deltaY / 500), event.clientX - left, event.clientY - top);
}, { passive: false });

viewport.addEventListener("pointerdown", (event) => {
  if (event.button === 0) press = { x: event.clientX, y: event.clientY, from: { ...view }, dragged: false };
});

window.addEventListener("pointermove", (event) => {
  if (!press) return;
  const [dx, dy] = [event.clientX - press.x, event.clientY - press.y];
  press.dragged ||= Math.hypot(dx, dy) >= DRAG_PIXELS;
  if (press.dragged) moveTo(press.from.x + dx, press.from.y + dy, view.scale);
});

viewport.addEventListener("click", (event) => {
  if (press?.dragged) return;
  // An arrow or a repeat's frame may lie over the partition that was meant.
  const under = [event.target, ...document.elementsFromPoint(event.clientX, event.clientY)];
  const shape = under.map((element) => element.closest('[class*="opens_"]')).find(Boolean);
  showPanel(shape ? panelOf(shape) : "summary");
});

// The click event follows the release, and must still see whether the press was a drag.
for (const type of ["pointerup", "pointercancel"]) {
  window.addEventListener(type, () => {
    const released = press;
    setTimeout(() => { if (press === released) press = null; });
  });
}

for (const shape of canvas.querySelectorAll('[class*="opens_"]')) {
  shape.setAttribute("tabindex", 0);
  shape.addEventListener("keydown", (event) => { if (event.key === "Enter") showPanel(panelOf(shape)); });
}
for (const button of document.querySelectorAll("button[data-detail]")) {
  button.addEventListener("click", () => showDetail(button.dataset.detail));
}
document.getElementById("zoom-in").addEventListener("click", () => zoom(1.25));
document.getElementById("zoom-out").addEventListener("click", () => zoom(0.8));
document.getElementById("fit").addEventListener("click", () => fit());
document.getElementById("show-summary").addEventListener("click", () => showPanel("summary"));
showDetail(document.body.dataset.detail);
