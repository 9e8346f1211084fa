// Getting data: from the server, or from the answers that a report holds.

const storedAnswers = new Map(
  [...document.querySelectorAll("script[data-question]")].map((script) => [
    JSON.parse(script.dataset.question),
    script,
  ]),
);
const isReport = storedAnswers.size > 0;

// The answer to a question of questions.py. Throws an error whose message is for the user.
async function ask(name, query = {}) {
  const given = Object.entries(query)
    .filter(([, value]) => value != null)
    .map(([key, value]) => [key, String(value)]);
  if (isReport) return storedAnswer(name, given);
  const reply = await fetch(`api/${name}?${new URLSearchParams(given)}`).catch(() => {
    throw new Error("The viewer's server does not answer. Is `forkgym view` still running?");
  });
  if (!reply.ok) throw new Error(await reply.text());
  return reply.json();
}

// Whether a report has the answer to a question.
function reportHolds(name, query) {
  return storedAnswers.has(reportKey(name, Object.entries(query)));
}

function storedAnswer(name, given) {
  const script = storedAnswers.get(reportKey(name, given));
  if (!script) {
    throw new Error("This report does not hold that. `forkgym view` on the run shows everything.");
  }
  const { answer, error } = JSON.parse(script.textContent);
  if (error) throw new Error(error);
  return answer;
}

function reportKey(name, given) {
  return JSON.stringify([name, given.toSorted(([a], [b]) => (a < b ? -1 : 1))]);
}
