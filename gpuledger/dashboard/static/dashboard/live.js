// Keeps the page fresh without disturbing whoever is using it, and says so when it cannot.
(() => {
  const EVERY = 5000, WHILE_HIDDEN = 60000;
  const byId = (id) => document.getElementById(id);
  // Signing in again, in any tab, changes the CSRF token.
  const csrfToken = () => document.cookie.match(/(?:^|; )csrftoken=(\w+)/)?.[1] ?? "";
  let timer, unanswered, sentAt = 0, took = 0;

  Object.assign(Idiomorph.defaults.callbacks, {
    beforeNodeMorphed: (old) => !old.matches?.("[data-keep], .dialog:popover-open"),
    beforeAttributeUpdated: (name, element) => !isTheirs(name, element),
  });

  // What a person has opened, ticked, chosen or typed stays as they left it. The rest must follow
  // the server, or a form would send something other than what its labels say.
  function isTheirs(name, element) {
    if (name === "checked") return !element.closest(".dialog");
    if (name !== "value") return name === "open" || name === "selected";
    return element.matches("textarea, input:not([type=hidden], [type=checkbox], [type=radio])") &&
      (element.value !== element.defaultValue || element === document.activeElement);
  }

  function refresh() {
    // Text that is being selected holds still, though not for so long that the page misleads.
    const isSelecting = !getSelection().isCollapsed && performance.now() - sentAt < WHILE_HIDDEN;
    if (!isSelecting) htmx.trigger("#page", "refresh");
    schedule();
  }

  function schedule() {
    clearTimeout(timer);
    // A page that is slow to make is asked for less often.
    timer = setTimeout(refresh, document.hidden ? WHILE_HIDDEN : Math.max(EVERY, 20 * Math.min(took, 1500)));
  }

  function say(trouble) {
    for (const notice of byId("connection").children) {
      notice.hidden = notice.id !== trouble;
      notice.querySelector("time").textContent = byId("as-of").textContent;
    }
    document.body.classList.toggle("disconnected", Boolean(trouble));
    const icon = document.querySelector("link[rel=icon]");
    const wanted = icon.dataset[trouble || byId("page").hasAttribute("data-alarm") ? "alarm" : "calm"];
    if (icon.getAttribute("href") !== wanted) icon.href = wanted;
  }

  htmx.on("htmx:configRequest", ({ detail }) => {
    sentAt = performance.now();
    if (detail.verb !== "get") return detail.formData.set("csrfmiddlewaretoken", csrfToken());
    for (const [name, value] of [...detail.formData]) if (!value) detail.formData.delete(name);
  });
  document.addEventListener("submit", ({ target: { elements } }) => {
    if (elements.csrfmiddlewaretoken) elements.csrfmiddlewaretoken.value = csrfToken();
  });
  htmx.on("htmx:afterRequest", ({ detail: { xhr: { status }, elt } }) => {
    took = performance.now() - sentAt;
    const isDown = status === 0 || status >= 500;
    const trouble = isDown ? "unreachable" : status === 401 ? "signed-out" : status >= 400 ? "refused" : "";
    say(trouble);
    // A preview or a filter that got no answer is sent again once the server is back.
    if (elt.matches("form")) unanswered = trouble ? elt : null;
    else if (unanswered && !trouble) htmx.trigger(unanswered, "input");
  });
  document.addEventListener("visibilitychange", () => (document.hidden ? schedule() : refresh()));
  say("");
  schedule();
})();
