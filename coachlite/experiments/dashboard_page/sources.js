// Where the runs come from: the page itself if it was saved, or else the server.

const POLL_MILLISECONDS = 2000;
const PATIENCE_MILLISECONDS = 6000; // the page then warns of a slow server, but keeps waiting
const GIVE_UP_MILLISECONDS = 120_000;
const PROGRESS_MILLISECONDS = 1500;

const asPast = (run) => (run.status === "running" ? { ...run, status: "was running" } : run);

export class SavedRuns {
  isStale = false;

  constructor({ time, runs }) {
    this.runs = runs.map(asPast);
    this.state = `A page saved on ${new Date(time * 1000).toLocaleString()}`;
  }

  want() {}
}

export class LiveRuns {
  isStale = false;
  #listing = "[]";
  #heardAt = null;
  #details = new Map(); // by run id
  #wanted = new Map(); // the version to fetch, by run id
  #isReading = false;
  #isBehind = false; // true while the list of runs arrives but their details do not
  #onChange;

  constructor(onChange) {
    this.#onChange = onChange;
    this.#poll();
  }

  get runs() {
    const runs = JSON.parse(this.#listing).map((run) => ({ ...run, details: this.#details.get(run.id) }));
    return this.isStale ? runs.map(asPast) : runs;
  }

  get state() {
    if (this.isStale) {
      const age = this.#heardAt ? ` This is as of ${this.#heardAt.toLocaleString()}.` : "";
      return `The server does not answer.${age}`;
    }
    if (this.#isBehind) return "The server is slow to read a run, so the curves may be behind";
    if (!this.#heardAt) return "Reading the runs";
    return this.#listing === "[]" ? "Waiting for a run" : "Following the runs";
  }

  // Sets the runs whose details are fetched.
  want(runs) {
    this.#wanted = new Map(runs.map((run) => [run.id, run.version]));
    this.#readDetails();
  }

  async #poll() {
    const goStale = () => {
      if (this.isStale) return;
      this.isStale = true;
      this.#onChange();
    };
    const patience = setTimeout(goStale, PATIENCE_MILLISECONDS);
    const listing = await get("runs.json")
      .then((response) => response.ok && response.text())
      .catch(() => null);
    clearTimeout(patience);
    setTimeout(() => this.#poll(), POLL_MILLISECONDS);
    if (!listing) return goStale();
    const isNews = listing !== this.#listing || this.isStale || !this.#heardAt;
    [this.#listing, this.#heardAt, this.isStale] = [listing, new Date(), false];
    if (isNews) this.#onChange();
    else this.#readDetails(); // fetches any details that a lost connection left unread
  }

  async #readDetails() {
    if (this.#isReading || this.isStale) return;
    this.#isReading = true;
    let [hasNews, shownAt] = [false, performance.now()];
    for (const id of [...this.#wanted.keys()]) {
      const version = this.#wanted.get(id);
      if (!version || version === this.#details.get(id)?.version) continue;
      const patience = setTimeout(() => {
        this.#isBehind = true;
        this.#onChange();
      }, PATIENCE_MILLISECONDS);
      const details = await getDetails(id).catch(() => null);
      clearTimeout(patience);
      hasNews ||= Boolean(details) || this.#isBehind;
      this.#isBehind = false;
      if (!details) break;
      this.#details.set(id, { ...details, version });
      if (performance.now() - shownAt > PROGRESS_MILLISECONDS) {
        this.#onChange();
        shownAt = performance.now();
      }
    }
    this.#isReading = false;
    if (hasNews) this.#onChange();
  }
}

const get = (path) => fetch(path, { cache: "no-cache", signal: AbortSignal.timeout(GIVE_UP_MILLISECONDS) });

async function getDetails(id) {
  const response = await get(`runs/${id}.json`);
  if (response.status !== 500) return response.ok ? response.json() : null;
  return {
    signals: [],
    settings: [],
    problems: ["The server could not read this run. Its terminal says why."],
  };
}
