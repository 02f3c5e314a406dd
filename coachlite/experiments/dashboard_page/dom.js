// DOM helpers. A user's text is added only through `element` or `textContent`, so it is never read as HTML.

export const byId = (id) => document.getElementById(id);

export function element(tag, { dataset, ...properties }, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  Object.assign(made.dataset, dataset);
  made.append(...children);
  return made;
}

export const swatch = (color) =>
  element("span", { className: "swatch", style: color ? `background: ${color}` : "" });

export const statusOf = (run, tag) =>
  element(tag, { className: "status", dataset: { status: run.status } }, run.status);

export function table(header, rows) {
  const parts = [element("thead", {}, element("tr", {}, ...header)), element("tbody", {}, ...rows)];
  return element("div", { className: "scrolling" }, element("table", {}, ...parts));
}

// Unchanged nodes stay in place, so that a refresh does not disturb a click, focus, selection or scroll.
export function updateChildren(parent, nodes) {
  nodes.forEach((node, index) => {
    const old = parent.childNodes[index];
    if (old instanceof HTMLDetailsElement && node instanceof HTMLDetailsElement) node.open = old.open;
    if (!old) parent.append(node);
    else if (!old.cloneNode().isEqualNode(node.cloneNode())) old.replaceWith(node);
    else if (old instanceof HTMLInputElement) {
      for (const key of ["checked", "indeterminate", "onchange"]) old[key] = node[key];
    } else updateChildren(old, [...node.childNodes]);
  });
  while (parent.childNodes.length > nodes.length) parent.lastChild.remove();
}
