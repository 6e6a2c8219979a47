// Shows a schedule's words and next runs while its form is filled in. Without this, the Preview button does.
"use strict";

{
  const PAUSE_IN_TYPING = 250;
  const NOT_TIMING = ["name", "task", "arguments"];
  const form = document.querySelector(".editor form");
  const preview = document.getElementById("preview");
  let timer, request;

  function mark(name, mistake) {
    document.getElementById(`${name}-mistake`).textContent = mistake;
    document.getElementById(name).setAttribute("aria-invalid", Boolean(mistake));
  }

  async function update() {
    const { signal } = (request = new AbortController());
    const body = new URLSearchParams(new FormData(form));
    body.set("preview", "1");
    body.delete("arguments");
    try {
      const response = await fetch(form.action, { method: "POST", body, redirect: "error", signal });
      const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
      preview.replaceChildren(...fresh.getElementById("preview").childNodes);
      for (const { dataset } of form.querySelectorAll("[data-field]")) {
        if (NOT_TIMING.includes(dataset.field)) continue;
        mark(dataset.field, fresh.getElementById(`${dataset.field}-mistake`).textContent);
      }
    } catch {
      if (!signal.aborted) preview.replaceChildren("The preview could not be loaded. What you typed is kept.");
    }
  }

  form.querySelector("[name=preview]").hidden = true;
  form.addEventListener("input", ({ target }) => {
    if (NOT_TIMING.includes(target.name)) return mark(target.name, "");
    request?.abort(); // A slow answer must not replace a newer one.
    clearTimeout(timer);
    timer = setTimeout(update, PAUSE_IN_TYPING);
  });
}
