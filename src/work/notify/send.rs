//! Sends one notice from the daemon, unless a batch script has.

use super::news::{End, News};
use crate::base::error::{Context, Error, Result};
use crate::base::shell::{self, quote};
use crate::base::spawn;
use crate::model::notify::{Notify, curl_line};
use crate::script::notify::{FILE, MAIL};
use crate::work::managed::Managed;

/// Tells of the work's `end`, or of its start if there is none.
pub async fn send(to: &Notify, news: &News, end: Option<&End>, managed: &Managed) -> Result<()> {
    let (event, status, words) = match end {
        Some(end) => ("end", end.status.as_str(), end.words.as_str()),
        None => ("start", "RUNNING", "has started, after a long wait"),
    };
    let caller = managed.background();
    for (key, dir) in &news.dirs {
        let (site, dir) = (managed.reach(key, &caller).await?, quote(dir));
        let forget = if end.is_some() { format!("rm -f {dir}/{FILE}") } else { String::new() };
        // By a listing, since NFS remembers a name that was missing.
        let look = format!(
            "{forget}\nfor mark in {dir}/notifie[d]/{event}-sen[t]; do [[ $mark != *-sent ]] || section sent; done"
        );
        if site.run(&caller, &look).await?.has("sent") {
            return Ok(());
        }
    }
    let text = format!("{} {words}", news.title);
    match to {
        Notify::Webhook(url) => {
            // Slack shows `text`, and Discord `content`.
            let body = serde_json::json!({"text": text, "content": text, "event": event, "status": status});
            let options = [
                ("url", url.as_str()),
                ("header", "Content-Type: application/json"),
                ("data-raw", &body.to_string()),
            ];
            let (config, origin) = (
                String::from_iter(options.map(|(name, value)| curl_line(name, value))),
                caller.origin.clone(),
            );
            spawn::curl(&config, &origin).await.context(&news.title)
        }
        // Whoever has cancelled it knows.
        Notify::Mail(_) if end.is_some_and(|end| end.is_cancelled) => Ok(()),
        Notify::Mail(address) => {
            let (key, options) = &news.mail_site;
            let script = format!(
                "{MAIL}mail_news {}",
                shell::join([address, &text].into_iter().chain(options))
            );
            let output = managed.reach(key, &caller).await?.run(&caller, &script).await?;
            output.or(|| Error::new("Slurm did not take the job that carries the mail")).map(drop)
        }
    }
}
