// The episode browser: its filters, its list, and the group of the episode that is open.

const LISTED = 200; // rows at a time
const FILTERS = ["run", "step", "role", "outcome", "rules", "pareto", "opponent", "coach"];
let entries = [];
let tallies = []; // of the whole runs: each has a value for every filter, and a `count`
let opened = null; // stays open through updates, even once its group has left the sample
let listed = LISTED;

// The filters and the open episode live in the address, and the controls only show that. So Back and a reload agree.
const chosen = (name) => new URLSearchParams(location.hash.slice(1)).get(name) ?? "";

function choose(changes, asNewPage = false) {
  const all = new URLSearchParams(location.hash.slice(1));
  for (const [name, value] of Object.entries(changes)) value ? all.set(name, value) : all.delete(name);
  history[asNewPage ? "pushState" : "replaceState"](null, "", `#${all}`);
}

function filterValues(run, { step, dataset }, kind) {
  const heldOut = dataset ? `, ${dataset.replace(/^eval_?/, "held out ").trim()}` : "";
  return { ...kind, run: run.name, step: step == null ? null : `${step}${heldOut}`, opponent: kind.opponent ?? run.opponent };
}

const entriesOf = (run, group) => group.episodes.map((episode, at) => (
  { ...filterValues(run, group, episode.kind), id: `${run.name}/${group.id}/${at}`, group, episode }));

const talliesOf = (run) => Object.entries(run.counts.rows ?? {}).map(([key, count]) => {
  const row = Object.fromEntries(JSON.parse(key).map((value, at) => [run.counts.columns[at], value]));
  return { ...filterValues(run, row, row), count };
});

const passing = (names) => {
  const wanted = names.map((name) => [name, chosen(name)]).filter(([, value]) => value);
  return (each) => wanted.every(([name, value]) => each[name] === value);
};
const sum = (rows) => rows.reduce((total, row) => total + row.count, 0);
// Titles are not counted, and nor are steps in a very long run.
const canCount = (step) => !chosen("title").trim() && report.runs.every(({ counts }) => counts.rows && (counts.by_step || !step));

function showFilters() {
  for (const name of FILTERS) {
    const select = $(`#filter-${name}`);
    const values = new Set([...entries, ...tallies, { [name]: chosen(name) }].map((each) => each[name]).filter(Boolean));
    const counts = Map.groupBy(tallies.filter(passing(FILTERS.filter((each) => each !== name))), (each) => each[name]);
    const isCounted = canCount(name === "step" || chosen("step"));
    const text = (value) => (name === "outcome" ? words(value) : value) + (isCounted ? ` (${count(sum(counts.get(value) ?? []))})` : "");
    const inOrder = name === "step" ? [...values].sort((one, other) => parseInt(other) - parseInt(one)) : [...values];
    setOptions(select, [["", "all"], ...inOrder.map((value) => [value, text(value)])]);
    select.value = chosen(name);
    select.parentElement.hidden = values.size < (name === "rules" ? 1 : 2) && !select.value;
  }
  if ($("#filter-title").value !== chosen("title")) $("#filter-title").value = chosen("title");
}

function showEpisodes(runs) {
  entries = runs.flatMap((run) => run.groups.flatMap((group) => entriesOf(run, group)));
  tallies = runs.flatMap(talliesOf);
  const total = runs.reduce((all, run) => all + run.episodes, 0);
  const sample = `This page holds ${count(entries.length)} of the ${count(total)} episodes, in whole groups: the newest, one for each ` +
    "outcome, those with teacher gaps, and the rest at random. negotiation-trl replay prints all.";
  update($("#sampled"), !total ? "No episode has been logged yet." : entries.length === total ? `All ${count(total)} episodes are here.` : sample);
  $("#browser").classList.toggle("no-steps", entries.every((entry) => entry.group.step == null));
  $("#browser").hidden = !total && !opened;
  opened = entries.find((entry) => entry.id === (opened?.id ?? chosen("episode"))) ?? opened;
  showList();
  listGaps(entries, runs.length > 1);
}

function howManyMatch(here) {
  const isAllHere = report.runs.reduce((all, run) => all + run.episodes, 0) === entries.length;
  const matches = (many) => (many === 1 ? "1 episode matches" : many ? `${count(many)} episodes match` : "No episode matches");
  if (isAllHere) return `${matches(here)}. `;
  if (!canCount(chosen("step"))) return `${matches(here)} among those on this page. `;
  return `${matches(sum(tallies.filter(passing(FILTERS))))} in all, and this page holds ${count(here)} of them. `;
}

function showList() {
  showFilters();
  const [passesFilters, sought] = [passing(FILTERS), chosen("title").trim().toLowerCase()];
  const passes = (entry) => passesFilters(entry) && `${entry.episode.title} ${entry.episode.codename ?? ""}`.toLowerCase().includes(sought);
  const matching = entries.filter(passes);
  if (!opened || !passes(opened)) [opened] = matching;
  const scroller = $("#list").closest(".scroll");
  if (scroller.scrollTop) { // new rows must not push those in view off the end
    const inView = [...$("#list").rows].findLast((row) => row.offsetTop < scroller.scrollTop + scroller.clientHeight);
    listed = Math.max(listed, matching.findIndex((entry) => entry.id === inView?.dataset.key) + 1);
  }
  const more = () => {
    listed += LISTED;
    showList();
  };
  const all = [...FILTERS, "title"];
  const clear = () => filter(Object.fromEntries(all.map((name) => [name, ""])), true);
  update(
    $("#matching"),
    howManyMatch(matching.length),
    matching.length > listed && [`The first ${count(listed)} are listed. `, keyed("more", action("List more", more)), " "],
    all.some(chosen) && keyed("clear", action("Clear the filters", clear)),
  );
  scroller.hidden = !matching.length;
  keepingPlace(scroller, $("#list").rows, () => update($("#list"), matching.slice(0, listed).map(rowOf)));
  showGroup();
}

// Scenarios of several issues often share one title.
const nameOf = ({ title, codename, issues }, most) => title.slice(0, most) + (issues && codename !== title ? ` (${codename.slice(0, most)})` : "");

function openEntry(entry) {
  opened = entry;
  choose({ episode: entry.id });
  showList();
}

function rowOf(entry) {
  const { outcome, reward, pareto_optimal: isOptimal } = entry.episode;
  const ending = [words(`${outcome}`), isOptimal && ", Pareto-optimal"];
  const cells = [entry.step ?? "–", el("button.link", nameOf(entry.episode, 100) || "(no title)"), ending].map((each) => el("td", each));
  const row = el(entry.id === opened?.id ? "tr.chosen" : "tr", cells, el("td.number", figure(reward, 2)));
  row.onclick = () => openEntry(entry);
  return keyed(entry.id, row);
}

function filter(changes, asNewPage) {
  choose(changes, asNewPage);
  listed = LISTED;
  $("#list").closest(".scroll").scrollTop = 0;
  showList();
}

function showGroup() {
  const episodes = opened ? [opened.episode, ...opened.group.episodes.filter((each) => each !== opened.episode)] : [];
  update(
    $("#group-title"),
    opened && `${nameOf(opened.episode, 200)} · ${opened.run}`,
    opened?.group.step != null && `, step ${opened.step}`,
    episodes.length > 1 && `, a group of ${episodes.length}`,
    opened && !entries.includes(opened) && el("span.muted", " · no longer in the list"),
  );
  const issues = Object.entries(opened?.episode.issues ?? {});
  update($("#issues"), issues.map(([role, values]) => el("p.muted", `To the ${role}: ${values.join("; ")}.`)));
  update($("#tree"), opened?.group.tree && treeView(opened.group)).hidden = !opened?.group.tree;
  const drawn = opened ? dealCharts(episodes) : [];
  update($("#group"), episodes.map((episode, at) => {
    const place = opened.group.episodes.indexOf(episode);
    const id = opened.id.replace(/\d+$/, place);
    const seeGaps = () => {
      choose({ gaps: id });
      showGaps();
      $("#credit").scrollIntoView();
    };
    return keyed(id, el(
      at ? "article.card" : "article.card.chosen",
      el("h3", endingOf(episode)),
      opened.group.tree && el("p.muted", lineage(opened.group, place)),
      episodes.some((each) => each.kind.opponent !== episode.kind.opponent) && el("p.muted", `against ${episode.kind.opponent}`),
      drawn[at],
      episode.opening && el("details", el("summary", "The opening"), episode.opening.map((each) => el("p.text", `${each.role}: ${each.content}`))),
      episode.turns.map((turn) => turnView(turn, { ended: endedIt(episode, turn) })),
      episode.credit && entries.includes(opened) && action("See the teacher gaps", seeGaps),
    ));
  }));
  drawCharts();
}

const endingOf = (episode) => `${words(`${episode.outcome}`)}${dealOf(episode)}, reward ${figure(episode.reward, 2)}`;

// A search is one step back, however many letters it has.
$("#episodes .controls").oninput = ({ target: { id, value } }) => filter({ [id.slice("filter-".length)]: value }, id !== "filter-title" || !chosen("title"));
addEventListener("popstate", () => {
  opened = null;
  showEpisodes(report.runs);
});
