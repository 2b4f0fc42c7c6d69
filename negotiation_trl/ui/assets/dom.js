"use strict";
// Builds the page. Text only ever becomes text nodes.

const $ = (selector) => document.querySelector(selector);

// Control characters and direction overrides are spelled out, so that they can be seen and do nothing.
const visible = (text) =>
  String(text).replace(/\r\n/g, "\n").replace(
    /[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g,
    (char) => `\\u${char.charCodeAt(0).toString(16).padStart(4, "0")}`,
  );

function fill(parent, ...children) {
  const kept = children.flat(Infinity).filter((child) => child || child === 0);
  parent.replaceChildren();
  for (const child of kept) parent.append(child instanceof Node ? child : visible(child));
  return parent;
}

// el("p.muted", "text", otherElement)
function el(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = document.createElement(tag);
  element.className = classes.join(" ");
  return fill(element, children);
}

// An element with a key stays itself through `update`, wherever it moves among its siblings.
function keyed(key, element) {
  element.dataset.key = key;
  return element;
}

const action = (text, onclick) => Object.assign(el("button.link", text), { onclick, type: "button" });

// As `fill`, but what is there already stays, and with it the focus, the selection and what the reader has unfolded.
function update(parent, ...children) {
  const kind = (node) => `${node.nodeName} ${node.dataset?.key ?? node.classList?.[0] ?? ""}`;
  const spare = new Map();
  for (const node of parent.childNodes) spare.set(kind(node), [...(spare.get(kind(node)) ?? []), node]);
  const nodes = [...fill(document.createDocumentFragment(), children).childNodes].map((fresh) => {
    const old = spare.get(kind(fresh))?.shift();
    return old ? become(old, fresh) : fresh;
  });
  for (const node of [...spare.values()].flat()) node.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
  return parent;
}

function become(old, fresh) {
  if (old.become) {
    old.become(fresh);
  } else if (old instanceof Text) {
    if (old.data !== fresh.data) old.data = fresh.data;
  } else {
    for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
      if (name === "open" || old.getAttribute(name) === fresh.getAttribute(name)) continue;
      if (fresh.hasAttribute(name)) old.setAttribute(name, fresh.getAttribute(name));
      else old.removeAttribute(name);
    }
    old.onclick = fresh.onclick;
    update(old, [...fresh.childNodes]);
  }
  return old;
}

function setOptions(select, options) {
  const before = select.value;
  update(select, options.map(([value, text]) => keyed(value, Object.assign(el("option", text), { value }))));
  if (options.some(([value]) => value === before)) select.value = before;
}

// Scrolls so that the first of `landmarks` in view stays where it is while `change` moves things above it.
function keepingPlace(scroller, landmarks, change) {
  const edge = scroller === document.scrollingElement ? 0 : scroller.getBoundingClientRect().top;
  const top = (element) => element.getBoundingClientRect().top;
  const places = scroller.scrollTop ? [...landmarks].filter((each) => each.offsetParent).map((each) => [each, top(each)]) : [];
  change();
  const kept = places.filter(([each]) => each.offsetParent);
  const [landmark, before] = kept.find(([, at]) => at >= edge) ?? kept.at(-1) ?? [];
  if (landmark) scroller.scrollTop += top(landmark) - before;
}

const figure = (value, digits = 3) => (value == null ? "none" : value.toFixed(digits).replace("-", "−"));
const count = (value) => value.toLocaleString("en");
const words = (name) => name.replaceAll("_", " ");

function turnView(turn, { label = turn.who, ended = false } = {}) {
  return el(
    `div.turn.${turn.who}${turn.invalid ? ".invalid" : ""}${ended ? ".ended" : ""}`,
    el("div.who", label, turn.invalid && !ended && ", never heard"),
    turn.thought && el("div.thought.text", turn.thought),
    turn.said && el("div.text", turn.said),
    turn.action && el("div.action", turn.action),
    turn.written && el("div.who", `written as ${turn.written}`),
    turn.outlook && el("div.who", turn.outlook),
    turn.advantage != null && el("div.who", `advantage ${figure(turn.advantage)}`),
    turn.points && el("div.who", `points: buyer ${turn.points[0]}, seller ${turn.points[1]}`),
    turn.invalid && el("div.broke", ended ? "This ended the episode: " : "Discarded: ", turn.broke.replace(/\.?$/, ".")),
    turn.coach && el("div.coach.text", `The coach: this lost about ${figure(turn.coach.regret, 2)} in reward. ${turn.coach.advice}`),
  );
}
