// Every page works without this script. It adds updates in place and the theme switch.
"use strict";

const REFRESH_EVERY = 3000;
const THEME = "litestar-queues-theme";
const root = document.documentElement;

// Make `shown` equal `fresh` while keeping its nodes, so that focus, scrolling and open details survive.
function patch(shown, fresh) {
  if (shown.isEqualNode(fresh)) return;
  if (shown.nodeType !== Node.ELEMENT_NODE) {
    shown.nodeValue = fresh.nodeValue;
    return;
  }
  if (shown.hasAttribute("data-keep")) return;
  for (const name of new Set([...shown.getAttributeNames(), ...fresh.getAttributeNames()])) {
    if (name === "open" || shown.getAttribute(name) === fresh.getAttribute(name)) continue;
    if (fresh.hasAttribute(name)) shown.setAttribute(name, fresh.getAttribute(name));
    else shown.removeAttribute(name);
  }
  patchChildren(shown, fresh);
}

// A child with an id only ever stands for that id, so a focused button never comes to mean another row.
function patchChildren(shown, fresh) {
  const kind = (node) => `${node.nodeName}#${node.id ?? ""}`;
  const spare = Map.groupBy(shown.childNodes, kind);
  const pairs = [...fresh.childNodes].map((wanted) => [spare.get(kind(wanted))?.shift(), wanted]);
  const kept = new Set(pairs.map(([old]) => old));
  for (const node of [...shown.childNodes]) if (!kept.has(node)) node.remove();
  let next = shown.firstChild;
  for (const [old, wanted] of pairs) {
    if (old) patch(old, wanted);
    // Moving an element would blur it, so text gives way.
    while (old?.nodeType === Node.ELEMENT_NODE && next?.nodeType === Node.TEXT_NODE) next = next.nextSibling;
    if (old && old === next) next = next.nextSibling;
    else shown.insertBefore(old ?? wanted, next);
  }
}

async function refresh(main) {
  const response = await fetch(location.href, { redirect: "error", signal: AbortSignal.timeout(30000) });
  const fresh = new DOMParser().parseFromString(await response.text(), "text/html").querySelector("main[data-live]");
  if (!fresh) throw new Error(`The page answered with status ${response.status}.`);
  patch(main, fresh);
}

function keepFresh(main, button) {
  let paused = false;
  const show = (state) => (button.textContent = button.dataset.state = state);
  const tick = async () => {
    if (!paused && !document.hidden && getSelection().isCollapsed) {
      const state = await refresh(main).then(() => "Live", () => "Offline");
      if (!paused) show(state);
    }
    setTimeout(tick, REFRESH_EVERY);
  };
  button.addEventListener("click", () => show((paused = !paused) ? "Paused" : "Live"));
  show("Live");
  setTimeout(tick, REFRESH_EVERY);
}

function switchTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  root.dataset.theme = (root.dataset.theme || system) === "dark" ? "light" : "dark";
  localStorage.setItem(THEME, root.dataset.theme === system ? "" : root.dataset.theme);
}

// What was done is said once, not again on each reload or to whoever is sent the link.
function forgetNotice() {
  const url = new URL(location.href);
  if (!url.searchParams.has("done")) return;
  url.searchParams.delete("done");
  url.searchParams.delete("count");
  history.replaceState(null, "", url);
}

addEventListener("DOMContentLoaded", () => {
  const main = document.querySelector("main[data-live]");
  const live = document.getElementById("live");
  if (main) keepFresh(main, live);
  else live.hidden = true;
  document.getElementById("theme").addEventListener("click", switchTheme);
  document.querySelector(".switches").hidden = false;
  forgetNotice();
});
root.dataset.theme = localStorage.getItem(THEME) ?? "";
