// Builds and updates elements. A string is always text, never markup.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== undefined) element.setAttribute(name, value);
  }
  element.append(...present(children));
  return element;
}

const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);

/** Makes an HTML element. Children may be nodes, text or lists; empty ones are left out. */
export const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);

/** Makes an SVG element, as html does. */
export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS('http://www.w3.org/2000/svg', tag), attributes, children);

/** Wraps a name from a user or an engine, so that its direction marks cannot reorder the text around it. */
export const name = (text) => html('bdi', { class: 'name' }, text);

/** Takes the direction marks out of a sentence that has such names in it, as they would turn the rest around. */
export const sentence = (text) => text.replace(/\p{Bidi_Control}/gu, '\ufffd');

/**
 * Gives parent these children. It changes only what differs, so focus and selected
 * text survive a refresh. Nodes are reused, so listen for events on the parent.
 */
export function render(parent, ...children) {
  const wanted = present(children).map((child) => (child instanceof Node ? child : new Text(child)));
  wanted.forEach((node, i) => {
    const old = parent.childNodes[i];
    if (!old) parent.append(node);
    else if (old.isEqualNode(node)) return;
    else if (node instanceof Element && old.nodeName === node.nodeName) update(old, node);
    else old.replaceWith(node);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

function update(old, model) {
  for (const name of old.getAttributeNames()) if (!model.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of model.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  render(old, ...model.childNodes);
}

/** Calls handle with each button that is pressed inside parent. */
export function onButton(parent, handle) {
  parent.addEventListener('click', ({ target }) => {
    const button = target.closest('button');
    if (button) handle(button);
  });
}

/** Marks the button of a group that has this value as the chosen one. */
export function choose(group, value) {
  for (const button of group.children) button.setAttribute('aria-pressed', button.value === value);
}
