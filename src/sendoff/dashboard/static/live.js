// Auto-refresh, chart cursors and the theme switch. Every page also works without this script.
"use strict";

const REFRESH_INTERVAL_MS = 2000;
const REQUEST_TIMEOUT_MS = 15000;
// The delay is this multiple of the last request's duration, so a tab uses at most 10% of a slow store.
const DELAY_FACTOR = 9;

const root = document.documentElement;
const getById = (id) => document.getElementById(id);
// On a touch screen, an element keeps its hover state after a tap.
const canHover = matchMedia("(hover: hover)");
let cursor = null;
let isSubmitting = false;

// Set before the first paint, to prevent a flash of the wrong theme.
root.dataset.theme = localStorage.getItem("sendoff-theme") ?? "";

function switchTheme() {
  const prefersDark = matchMedia("(prefers-color-scheme: dark)").matches;
  root.dataset.theme = root.dataset.theme ? "" : prefersDark ? "light" : "dark";
  localStorage.setItem("sendoff-theme", root.dataset.theme);
}

const isPaused = () => sessionStorage.getItem("sendoff-paused") === "true";

function setPaused(paused) {
  sessionStorage.setItem("sendoff-paused", paused);
  showLiveStatus();
}

// Returns the reason why an update would disturb the user, or "" if there is none.
function getInteraction() {
  if (String(getSelection())) return "text is selected";
  if (document.querySelector("dialog[open]")) return "a dialog is open";
  const isPointing = canHover.matches && document.querySelector(":is(tr, article) form:hover");
  return isPointing ? "the pointer is on a button" : "";
}

const canUpdate = () => !(isSubmitting || isPaused() || document.hidden || getInteraction());

function showLiveStatus() {
  const interaction = isPaused() ? "" : getInteraction();
  const button = getById("live");
  const label = isPaused() || interaction ? "Paused" : "Live";
  button.ariaPressed = label === "Live";
  button.title = interaction ? `Updates are paused while ${interaction}` : "Pause or resume the updates";
  if (button.textContent !== label) button.textContent = label;
}

// Patches `oldNode` in place, which preserves focus, scroll positions and open tracebacks.
function patchNode(oldNode, newNode) {
  if (oldNode.nodeType !== Node.ELEMENT_NODE) {
    if (oldNode.data !== newNode.data) oldNode.data = newNode.data;
    return;
  }
  if (oldNode.hasAttribute("data-no-refresh") || oldNode.isEqualNode(newNode)) return;
  for (const name of new Set([...oldNode.getAttributeNames(), ...newNode.getAttributeNames()])) {
    const value = newNode.getAttribute(name);
    if (name === "open" || value === oldNode.getAttribute(name)) continue;
    if (value === null) oldNode.removeAttribute(name);
    else oldNode.setAttribute(name, value);
  }
  // Elements with ids match only their own, so a focused button never becomes another job's.
  const getNodeKey = (node) => `${node.nodeName}#${node.id ?? ""}`;
  const unmatchedNodes = Map.groupBy(oldNode.childNodes, getNodeKey);
  const children = [...newNode.childNodes].map((child) => {
    const match = unmatchedNodes.get(getNodeKey(child))?.shift();
    if (match) patchNode(match, child);
    return match ?? child;
  });
  for (const staleNode of [...unmatchedNodes.values()].flat()) staleNode.remove();
  // Moving an element would blur it, so the others are arranged around the one with the focus.
  const anchor = children.findIndex((child) => child.contains(document.activeElement));
  if (children.every((child, index) => child === oldNode.childNodes[index])) return;
  if (anchor < 0) return oldNode.append(...children);
  children[anchor].before(...children.slice(0, anchor));
  children[anchor].after(...children.slice(anchor + 1));
}

async function refreshPage() {
  let errorText = "The dashboard is not responding.";
  try {
    const response = await fetch(location.href, { signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS) });
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    if (response.ok && page.getElementById("pages")) {
      errorText = "";
      if (canUpdate()) for (const id of ["pages", "main"]) patchNode(getById(id), page.getElementById(id));
      if (cursor?.chart.isConnected) moveCursor(cursor.chart, cursor.index);
    } else {
      errorText = page.getElementById("reason")?.textContent ?? errorText;
    }
  } catch (error) {
    console.debug(error);
  }
  const warning = errorText && `This page is out of date. ${errorText}`;
  if (getById("refresh-error").textContent !== warning) getById("refresh-error").textContent = warning;
  getById("refresh-error").hidden = !errorText;
}

async function runRefreshLoop() {
  const startedAt = performance.now();
  showLiveStatus();
  if (canUpdate()) await refreshPage();
  const delay = (performance.now() - startedAt) * DELAY_FACTOR;
  setTimeout(runRefreshLoop, Math.min(Math.max(REFRESH_INTERVAL_MS, delay), REQUEST_TIMEOUT_MS));
}

// Shows the values of point `index` in the chart's legend, or the latest values without an index.
function moveCursor(chart, index) {
  const xPositions = JSON.parse(chart.dataset.xPositions);
  const pointIndex = Math.max(0, Math.min(index ?? Infinity, xPositions.length - 1));
  const figure = chart.closest("figure");
  cursor = index === undefined ? null : { chart, index: pointIndex };
  for (const item of figure.querySelectorAll("[data-labels]")) {
    item.querySelector("b").textContent = JSON.parse(item.dataset.labels)[pointIndex];
  }
  chart.querySelector(".cursor").setAttribute("d", cursor ? `M${xPositions[pointIndex]} 0V100` : "");
  const time = new Date(JSON.parse(chart.dataset.timestamps)[pointIndex] * 1000);
  figure.querySelector("output").textContent = cursor ? time.toLocaleString() : "";
}

function addChartListener(type, handler) {
  addEventListener(type, (event) => {
    const chart = event.target.closest?.("svg[data-x-positions]");
    if (chart) handler(chart, event);
  });
}

addChartListener("pointermove", (chart, event) => {
  const box = chart.getBoundingClientRect();
  const pointerX = ((event.clientX - box.left) / box.width) * chart.viewBox.baseVal.width;
  const distances = JSON.parse(chart.dataset.xPositions).map((x) => Math.abs(x - pointerX));
  moveCursor(chart, distances.indexOf(Math.min(...distances)));
});
addChartListener("keydown", (chart, event) => {
  const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (step) moveCursor(chart, cursor?.chart === chart ? cursor.index + step : Infinity);
});
addChartListener("pointerout", (chart) => moveCursor(chart));
addChartListener("focusout", (chart) => moveCursor(chart));

// The second click of a double click may land on a dialog's button, or on another row's.
addEventListener("click", (event) => {
  if (event.detail > 1 && event.target.closest("form[method=post]")) event.preventDefault();
});
addEventListener("submit", (event) => {
  if (event.target.method !== "post") return;
  if (isSubmitting) event.preventDefault();
  isSubmitting = true;
  sessionStorage.setItem("sendoff-scroll", JSON.stringify([location.pathname, scrollY]));
});
// The browser may restore a page from its cache, with its variables.
addEventListener("pageshow", () => (isSubmitting = false));

addEventListener("DOMContentLoaded", () => {
  if (!getById("pages")) return;
  getById("theme").hidden = getById("live").hidden = false;
  getById("theme").onclick = switchTheme;
  getById("live").onclick = () => setPaused(!isPaused());
  for (const type of ["selectionchange", "pointerover", "toggle"]) {
    document.addEventListener(type, showLiveStatus, { capture: true });
  }
  showLiveStatus();
  // An action reloads the page, which would otherwise return to its top.
  const [path, scrollOffset] = JSON.parse(sessionStorage.getItem("sendoff-scroll")) ?? [];
  if (getById("notice") && path === location.pathname) scrollTo(0, scrollOffset);
  // On a narrow screen the navigation scrolls horizontally, so center the current link.
  const current = document.querySelector("[aria-current=page]");
  if (current) getById("pages").scrollLeft = current.offsetLeft - (innerWidth - current.offsetWidth) / 2;
  // Remove the action's parameters, so that a reload does not show its notice again.
  const url = new URL(location);
  for (const name of ["notice", "signature"]) url.searchParams.delete(name);
  history.replaceState(null, "", url);
  setTimeout(runRefreshLoop, REFRESH_INTERVAL_MS);
});
