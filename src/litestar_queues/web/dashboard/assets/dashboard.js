// Every page works without this script. It adds updates in place and the theme switch, and keeps the reader's place.
"use strict";

const REFRESH_EVERY = 3000;
const THEME = "litestar-queues-theme";
const PLACE = "litestar-queues-place";
const root = document.documentElement;
const canHover = matchMedia("(hover: hover)");
let isHeld = false;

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
  // Rows neither come nor go under the pointer, or a click would land on another. Their contents still change.
  if (canHover.matches && shown.matches("tbody:hover, ul:hover")) {
    const ids = (parent) => [...parent.children].map(kind).join();
    isHeld ||= ids(shown) !== ids(fresh);
    for (const [old, wanted] of pairs) if (old) patch(old, wanted);
    return;
  }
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

// Return the state that the badge is to show.
async function refresh(main) {
  const response = await fetch(location.href, { redirect: "manual", signal: AbortSignal.timeout(15000) });
  if (response.type === "opaqueredirect" || [401, 403].includes(response.status)) return "Signed out";
  // A page of ours that refuses, as for a schedule that is gone, takes the place of what is no longer true.
  const fresh = new DOMParser().parseFromString(await response.text(), "text/html").querySelector("main#main");
  if (!fresh) return "Offline";
  if (!getSelection().isCollapsed) return "Held";
  const row = main.querySelector("tr:hover, li:hover");
  const top = row?.getBoundingClientRect().top;
  isHeld = false;
  patchChildren(main, fresh);
  if (row?.isConnected) scrollBy(0, row.getBoundingClientRect().top - top);
  return isHeld ? "Held" : "Live";
}

const MEANINGS = {
  Live: "Pause updates",
  Paused: "Resume updates",
  Held: "Updates wait while text is selected or the pointer is on a row",
  Offline: "The app does not answer, so this page is out of date",
  "Signed out": "This page is out of date. Click to sign in again",
};

function keepFresh(main, button) {
  let paused = false;
  const show = (state) => {
    button.textContent = button.dataset.state = state;
    button.title = MEANINGS[state];
    if (state !== "Paused") main.toggleAttribute("data-stale", ["Offline", "Signed out"].includes(state));
  };
  const tick = async () => {
    if (!paused && !document.hidden) {
      const state = await refresh(main).catch(() => "Offline");
      if (!paused) show(state);
    }
    setTimeout(tick, REFRESH_EVERY);
  };
  button.addEventListener("click", () => {
    if (button.dataset.state === "Signed out") location.reload();
    else show((paused = !paused) ? "Paused" : "Live");
  });
  show("Live");
  setTimeout(tick, REFRESH_EVERY);
}

// A form is sent once, and the page that it comes back to opens at the same row.
function onSubmit(event) {
  const form = event.target;
  if (form.method !== "post" || event.defaultPrevented) return;
  if (form.hasAttribute("aria-busy")) return event.preventDefault();
  form.setAttribute("aria-busy", "true");
  setTimeout(() => form.removeAttribute("aria-busy"), 10000); // The reader may have stopped the request.
  const row = form.closest("tr[id]");
  if (!row) return;
  const button = [...row.querySelectorAll("button")].indexOf(event.submitter);
  sessionStorage.setItem(PLACE, JSON.stringify({ id: row.id, top: row.getBoundingClientRect().top, button }));
}

function returnToPlace() {
  const place = JSON.parse(sessionStorage.getItem(PLACE));
  sessionStorage.removeItem(PLACE);
  const row = place && document.getElementById(place.id);
  if (!row) return;
  scrollBy(0, row.getBoundingClientRect().top - place.top);
  row.querySelectorAll("button")[place.button]?.focus({ preventScroll: true });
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
  returnToPlace();
});
addEventListener("submit", onSubmit);
root.dataset.theme = localStorage.getItem(THEME) ?? "";
