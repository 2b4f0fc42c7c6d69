// A group whose episodes forked, as a tree: where they parted, and what each branch earned.

function lineage({ episodes }, place) {
  const { fork } = episodes[place];
  const parent = episodes.findIndex((each) => each.index === fork?.of);
  return `Episode ${place + 1}${parent >= 0 && fork.at > 0 ? `, which parts from episode ${parent + 1} at turn ${fork.at + 1}` : ""}`;
}

function branchView(group, { episodes, from, to, reward, branches }) {
  const episode = group.episodes[episodes[0]];
  const moves = episode.turns.filter((turn) => turn.own).slice(from, to).map((turn, at) => el(
    "span.move",
    el("span.who", `turn ${from + at + 1} `),
    el("span.action", shortened(turn.action ?? turn.said ?? "", 60)),
  ));
  const showCard = () => $(`#group > [data-key$="/${episodes[0]}"]`).scrollIntoView({ block: "start" });
  const earned = branches.length
    ? el("span.muted", `${episodes.length} episodes part at turn ${to + 1}, mean reward ${figure(reward, 2)}`)
    : action(`episode ${episodes[0] + 1}: ${endingOf(episode)}`, showCard);
  return el("li", el("div.branch", moves, earned), branches.length > 0 && el("ul", branches.map((each) => branchView(group, each))));
}

const treeView = (group) => [el("h3", "Where its episodes parted"), el("ul", group.tree.map((each) => branchView(group, each)))];
