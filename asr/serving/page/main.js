// Ask for the API key if the server has one, and show the view that the address names.

import { request } from "./api.js";
import { $, showProblem } from "./dom.js";
import { fitText, startReviewing } from "./review.js";
import { startTranscribing } from "./transcribe.js";

async function signIn() {
  for (;;) {
    try {
      return await (await request("settings")).json();
    } catch (error) {
      if (error.status !== 401) throw error;
      if (!$("sign-in").hidden) showProblem("That is not this server's key.");
    }
    $("sign-in").hidden = false;
    $("key").select();
    await new Promise((resolve) => ($("sign-in").onsubmit = (event) => resolve(event.preventDefault())));
    sessionStorage.setItem("key", $("key").value.trim());
  }
}

function showView(hasReview) {
  const name = hasReview && location.hash !== "#transcribe" ? "review" : "transcribe";
  $("review-view").hidden = name !== "review";
  $("transcribe-view").hidden = name !== "transcribe";
  for (const link of $("tabs").children) link.ariaCurrent = link.hash === `#${name}` ? "page" : null;
  for (const player of document.querySelectorAll("audio")) player.pause();
  showProblem(null);
  if (name === "review") {
    fitText();
    $("item").focus({ preventScroll: true });
  }
}

try {
  const settings = await signIn();
  $("sign-in").hidden = true;
  $("models").textContent = settings.models.join(" and ");
  document.title = `${$("models").textContent} · asr`;
  $("tabs").hidden = !settings.has_review;
  startTranscribing(settings);
  addEventListener("hashchange", () => showView(settings.has_review));
  showView(settings.has_review);
  if (settings.has_review) await startReviewing();
} catch (error) {
  showProblem(error.message);
}
