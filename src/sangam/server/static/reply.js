// One reply on the page. It keeps a frame for each event, so it can play slowly, and again.

const SLOW_FRAME_MS = 70;
const MOST_FRAMES_BEHIND = 40; // beyond this, slow motion skips frames
const MOST_BARS = 48;
const LEVEL_BOUNDS = [0.5, 0.7, 0.9]; // as in the legend

function runNode(run) {
  if (!run) return element("span", { className: "mask" });
  if (run.given || !run.text) return run.text;
  const probability = Math.exp(run.logprob);
  const level = LEVEL_BOUNDS.filter((bound) => probability >= bound).length;
  const title = `${(100 * probability).toFixed(1)}%`;
  return element("span", { className: `token level-${level}`, title }, run.text);
}

// A long reply's frames share bars, and a frame holds several passes if the page read it late.
function tokensPerPass(frames, givenTokens) {
  const unmasked = ({ finalCount, draft }) => finalCount + draft.filter(Boolean).length;
  const bars = Math.min(frames.length, MOST_BARS);
  let before = { finalCount: givenTokens, draft: [], passes: 0 };
  return Array.from({ length: bars }, (_, bar) => {
    const frame = frames[Math.ceil(((bar + 1) * frames.length) / bars) - 1];
    const rate = (unmasked(frame) - unmasked(before)) / (frame.passes - before.passes || 1);
    before = frame;
    return Math.max(0, rate); // a stop token hides what follows it
  });
}

class Reply {
  text = ""; // what is final of the frame that it ended on
  #lead;
  #tokens = [];
  #frames = []; // {finalCount, draft, text, reasoning, thoughtCount, finished, passes}
  #shown = -1;
  #drawn = 0; // frames that the bars cover
  #receiving = true;
  #player = null; // stands for the playback in progress
  #thought = element("div", { className: "thought", dir: "auto", hidden: true, title: "Reasoning" });
  #body = element("div", { className: "text", dir: "auto" });
  #summary = element("span", { className: "summary" }, "Waiting for the first pass…");
  #replay = element("button", { hidden: true }, "Replay");
  #slider = element("input", { type: "range", min: 0, hidden: true, ariaLabel: "Pass to show" });
  #bars = element("span", { className: "bars" });
  #pass = element("span", { className: "pass" });
  node = element(
    "article",
    { className: "reply", ariaBusy: true },
    this.#thought,
    this.#body,
    element(
      "footer",
      {},
      this.#summary,
      this.#pass,
      element("span", { className: "timeline", title: "Tokens unmasked by each pass" }, this.#bars, this.#slider),
      this.#replay,
    ),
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
        const [finalCount, passes] = [this.#tokens.length, usage.forward_passes];
        const thought = { reasoning: choice.delta?.reasoning ?? "", thoughtCount: choice.reasoning_tokens ?? 0 };
        this.#frames.push({ finalCount, draft: choice.draft ?? [], text, ...thought, finished: Boolean(reason), passes });
      }
    }
    const { completion_tokens: tokens, forward_passes: passes } = usage;
    return [
      `${counted(tokens, "token")} in ${counted(passes, "pass", "passes")}`,
      `${(tokens / (passes || 1)).toFixed(1)} tokens a pass`,
      `${((performance.now() - began) / 1000).toFixed(2)} s`,
      ...(reason === "length" ? ["cut off by the length limit"] : []),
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

  #thoughtRuns({ finalCount, draft, reasoning, thoughtCount, finished }) {
    const runs = runsOf([...this.#tokens.slice(0, finalCount), ...draft].slice(0, thoughtCount));
    return (finished ? finishedRuns : draftRuns)(runs, reasoning);
  }

  #runs({ finalCount, draft, text, thoughtCount, finished }) {
    const runs = runsOf([...this.#tokens.slice(0, finalCount), ...draft].slice(thoughtCount));
    // The server normalizes the given text, and gives its tokens a probability of 1.
    const lead = { text: this.#lead?.normalize() ?? "", logprob: 0 };
    const shown = (finished ? finishedRuns : draftRuns)([lead, ...runs], text);
    return shown.map((run) => run && { ...run, given: this.#isGiven(run) });
  }

  #isGiven(token) {
    return this.#lead !== undefined && token?.logprob === 0;
  }

  #show(place) {
    const scroller = byId("scroller");
    const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40;
    const frame = this.#frames[place];
    this.#slider.value = this.#shown = place;
    this.#thought.hidden = !frame.reasoning;
    this.#thought.replaceChildren(...this.#thoughtRuns(frame).map(runNode));
    this.#body.replaceChildren(...this.#runs(frame).map(runNode));
    this.#pass.textContent = `pass ${frame.passes}`;
    if (this.node.ariaBusy === "true") {
      // Some models draft with no masks, and rewrite the draft until it settles.
      const masks = frame.draft.filter((token) => !token).length;
      const rewriting = !masks && frame.draft.length && `Rewriting · ${counted(frame.draft.length, "draft token")}`;
      this.#summary.textContent = rewriting || `Unmasking · ${counted(masks, "mask")}`;
      this.#drawBars(place + 1);
    }
    const { children: bars } = this.#bars;
    [...bars].forEach((bar, n) => bar.classList.toggle("ahead", n / bars.length > place / this.#drawn));
    if (atEnd && this.node.ariaBusy === "true") scroller.scrollTop = scroller.scrollHeight;
  }

  #drawBars(count) {
    const { finalCount, draft } = this.#frames[0];
    const given = [...this.#tokens.slice(0, finalCount), ...draft].filter((token) => this.#isGiven(token));
    this.#drawn = count;
    const rates = tokensPerPass(this.#frames.slice(0, count), given.length);
    const most = Math.max(1, ...rates);
    const bars = rates.map(() => element("i"));
    bars.forEach((bar, n) => (bar.style.height = `${(100 * rates[n]) / most}%`));
    this.#bars.replaceChildren(...bars);
  }

  #settle(summary) {
    const last = this.#frames.at(-1);
    if (last && !last.finished) {
      // The masks go, so that the page shows what the next turn will be told.
      const kept = { ...last, draft: [] };
      const spelled = (runs) => runs.map((run) => run.text).join("");
      const [text, reasoning] = [this.#runs(kept), this.#thoughtRuns(kept)].map(spelled);
      this.#frames.push({ ...kept, text, reasoning, finished: true });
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
