// Follows a live run: asks the server what has changed, and says when the run or the server is in trouble.

const POLL_MILLISECONDS = 3000;
const [SLOW_MILLISECONDS, GIVE_UP_MILLISECONDS] = [15_000, 180_000];

// The edits are those of report/live.py.
function applied(data, changes) {
  const root = { data };
  for (const change of changes) {
    const path = ["data", ...change.path];
    const [parent, key] = [path.slice(0, -1).reduce((value, step) => value[step], root), path.at(-1)];
    parent[key] = "value" in change ? change.value : parent[key].toSpliced(change.at, change.remove, ...change.insert);
  }
  return root.data;
}

// In a bar that stays in view, and in the tab's title.
function showNews(runs, problem) {
  const troubled = runs.filter((run) => TROUBLES.includes(run.status?.state));
  const lines = problem ? [`This page is not being updated: ${problem}`] : troubled.map((run) => `${run.name} · ${statusLine(run.status)}`);
  update($("#news"), lines.map((line) => el("p", line))).hidden = !lines.length;
  const { status } = troubled[0] ?? runs.find((run) => run.status && run.status.state !== "finished") ?? runs[0];
  document.title = `${problem ? "not updated" : status ? statusLine(status) : "live"} · negotiation-trl report`;
}

async function changesSince(version) {
  let response, answer;
  try {
    const signal = AbortSignal.timeout(GIVE_UP_MILLISECONDS);
    response = await fetch("changes", { method: "POST", body: JSON.stringify({ version }), signal });
    answer = await response.json();
  } catch {
    throw new Error("the server does not answer. It carries on by itself once negotiation-trl report --serve is back.");
  }
  if (!response.ok) throw new Error(answer.error);
  return answer;
}

async function follow(version) {
  const slow = setTimeout(showNews, SLOW_MILLISECONDS, report.runs, "the server is slow to answer.");
  try {
    const answer = await changesSince(version);
    report = applied(report, answer.changes);
    ({ version } = answer);
    if (answer.changes.length) show();
    showNews(report.runs);
  } catch (error) {
    showNews(report.runs, error.message);
  }
  clearTimeout(slow);
  setTimeout(follow, POLL_MILLISECONDS, version);
}
