// One reply on the page. It keeps a frame for each event, so it can play slowly, and again.

const SLOW_FRAME_MS = 70;
const MOST_FRAMES_BEHIND = 40; // beyond this, slow motion skips frames
const LEVEL_BOUNDS = [0.5, 0.7, 0.9]; // as in the legend

function runNode(run) {
  if (!run) return element("span", { className: "mask" });
  if (run.given || !run.text) return run.text;
  const probability = Math.exp(run.logprob);
  const level = LEVEL_BOUNDS.filter((bound) => probability >= bound).length;
  const title = `${(100 * probability).toFixed(1)}%`;
  return element("span", { className: `token level-${level}`, title }, run.text);
}

class Reply {
  text = ""; // what is final of the frame that it ended on
  #lead;
  #tokens = [];
  #frames = []; // {finalCount, draft, text, finished}
  #shown = -1;
  #receiving = true;
  #player = null; // stands for the playback in progress
  #body = element("div", { className: "text", dir: "auto" });
  #summary = element("span", { className: "summary" }, "Waiting for the first pass…");
  #replay = element("button", { hidden: true }, "Replay");
  #slider = element("input", { type: "range", min: 0, hidden: true, ariaLabel: "Pass to show" });
  node = element(
    "article",
    { className: "reply", ariaBusy: true },
    this.#body,
    element("footer", {}, this.#summary, this.#replay, this.#slider),
  );

  // `lead` is an infill's text before its first gap, which comes with no tokens.
  constructor(lead) {
    this.#lead = lead;
    this.#replay.onclick = () => {
      this.#show(0);
      this.#play(() => true);
    };
    this.#slider.oninput = () => {
      this.#player = null;
      this.#show(Number(this.#slider.value));
    };
  }

  async follow(events, signal) {
    signal.onabort = () => (this.#player = null);
    const played = this.#play(() => byId("slow").checked);
    let summary;
    try {
      summary = await this.#receive(events);
    } catch (error) {
      if (!signal.aborted) throw error;
    } finally {
      this.#receiving = false;
    }
    await played;
    signal.onabort = null;
    this.#frames.length = this.#shown + 1;
    this.#settle(this.#frames.at(-1)?.finished && summary ? summary : "Stopped");
  }

  async #receive(events) {
    const began = performance.now();
    let usage, reason;
    for await (const event of events) {
      usage = event.usage ?? usage;
      for (const choice of event.choices) {
        reason = choice.finish_reason;
        this.#tokens.push(...finalTokens(choice));
        const text = choice.text ?? choice.delta.content ?? "";
        const finalCount = this.#tokens.length;
        this.#frames.push({ finalCount, draft: choice.draft ?? [], text, finished: Boolean(reason) });
      }
    }
    const { completion_tokens: tokens, forward_passes: passes } = usage;
    return [
      `${counted(tokens, "token")} in ${counted(passes, "pass", "passes")}`,
      `${(tokens / (passes || 1)).toFixed(1)} tokens a pass`,
      `${((performance.now() - began) / 1000).toFixed(2)} s`,
      ...(reason === "length" ? ["cut off at the end of the canvas"] : []),
    ].join(" · ");
  }

  async #play(isSlow) {
    const player = (this.#player = {});
    for (;;) {
      await sleep(isSlow() ? SLOW_FRAME_MS : 16);
      const behind = this.#frames.length - 1 - this.#shown;
      if (this.#player !== player || !(behind || this.#receiving)) return;
      const slowly = isSlow() && !document.hidden; // a hidden tab's timers crawl
      if (behind) this.#show(this.#shown + (slowly ? Math.ceil(behind / MOST_FRAMES_BEHIND) : behind));
    }
  }

  #runs({ finalCount, draft, text, finished }) {
    const runs = runsOf([...this.#tokens.slice(0, finalCount), ...draft]);
    // The server normalizes the given text, and gives its tokens a probability of 1.
    const lead = { text: this.#lead?.normalize() ?? "", logprob: 0 };
    const shown = (finished ? finishedRuns : draftRuns)([lead, ...runs], text);
    return shown.map((run) => run && { ...run, given: this.#lead !== undefined && run.logprob === 0 });
  }

  #show(place) {
    const scroller = byId("scroller");
    const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40;
    const frame = this.#frames[place];
    this.#slider.value = this.#shown = place;
    this.#body.replaceChildren(...this.#runs(frame).map(runNode));
    if (this.node.ariaBusy !== "true") return;
    this.#summary.textContent = `${counted(frame.draft.filter((token) => !token).length, "mask")} left`;
    if (atEnd) scroller.scrollTop = scroller.scrollHeight;
  }

  #settle(summary) {
    const last = this.#frames.at(-1);
    if (last && !last.finished) {
      // The masks go, so that the page shows what the next turn will be told.
      const text = this.#runs({ ...last, draft: [] }).map((run) => run.text).join("");
      this.#frames.push({ ...last, draft: [], text, finished: true });
      this.#show(this.#frames.length - 1);
    }
    this.text = this.#frames.at(-1)?.text ?? "";
    this.node.ariaBusy = false;
    this.#summary.textContent = summary;
    this.#slider.max = this.#shown;
    this.#slider.value = this.#shown;
    this.#replay.hidden = this.#slider.hidden = this.#frames.length < 2;
  }
}
