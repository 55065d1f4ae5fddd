//! `down` and `stop`: give the nodes back, and keep the files.

use futures_util::future::join_all;
use serde::{Deserialize, Serialize};

use super::handle::Outage;
use super::{Allocation, Allocations};
use crate::caller::Caller;
use crate::error::{Error, Result};
use crate::{text, timing};

#[derive(Default, Serialize, Deserialize)]
pub struct Down {
    /// Names or globs. Empty means all.
    pub names: Vec<String>,
    pub only_sandbox: bool,
    pub yes: bool,
    /// Keep the name, for `start`.
    pub stop: bool,
    /// Forget an allocation even if Slurm cannot be heard.
    pub purge: bool,
}

impl Allocations {
    pub async fn down(&self, request: Down, caller: &Caller) -> Result<()> {
        let mut chosen = self.select_or_all(&request.names)?;
        chosen.retain(|a| {
            !request.only_sandbox || a.record().sites_file == self.services.paths.sandbox_sites()
        });
        if chosen.is_empty() && !request.only_sandbox {
            caller.note("There are no allocations.");
        }
        for allocation in chosen.extract_if(.., |allocation| allocation.record().is_done()) {
            caller.note(format!("{} is already released.", allocation.name));
        }
        for allocation in
            chosen.extract_if(.., |allocation| request.stop && allocation.record().has_ended())
        {
            caller.note(format!("{} is already stopped.", allocation.name));
        }
        if chosen.is_empty() {
            return Ok(());
        }
        let unfinished: usize = chosen
            .iter()
            .map(|a| a.state().jobs.values().filter(|job| !job.state.is_final()).count())
            .sum();
        let ending = if unfinished > 0 {
            format!(", ending {}", text::count(unfinished, "job"))
        } else {
            String::new()
        };
        let names = text::list(chosen.iter().map(|allocation| &allocation.name));
        let verb = if request.stop { "Stop" } else { "Release" };
        caller.confirm(request.yes, format!("{verb} {names}{ending}?")).await?;

        let release = async |name: &str| {
            let _turn = self.lock_name(name).await;
            // A launch may have given the name new nodes while we waited.
            let Some(allocation) = self.current(name) else { return Ok(()) };
            allocation.release(&request, caller).await
        };
        let outcomes = join_all(chosen.iter().map(|allocation| release(&allocation.name))).await;
        let mut failures: Vec<Error> = outcomes.into_iter().filter_map(Result::err).collect();
        let _ = self.publish_hosts(caller, false);
        let last = failures.pop();
        caller.warn_all(failures.iter().map(Error::summary));
        last.map_or(Ok(()), Err)
    }
}

impl Allocation {
    async fn release(&self, request: &Down, caller: &Caller) -> Result<()> {
        let Down { purge, stop, .. } = *request;
        let stored = self.update(|state| {
            state.record.stopped |= stop;
            state.record.released |= !stop;
            None
        });
        // A full disk here is no reason to keep GPUs there.
        caller.warn_all(stored.err().map(|error| error.message));
        self.ask_again();
        let confirmed = async {
            let record = self.record();
            if !record.has_ended() {
                self.reach(caller).await?;
            } else if let Ok((site, quiet)) = self.background() {
                // Only so that other computers do not find it again.
                let mark = format!(
                    "echo down >{}/released",
                    crate::shell::quote(&record.hold_dir(record.hold))
                );
                let _ = tokio::time::timeout(timing::LISTING, site.run(&quiet, &mark)).await;
            }
            self.until(caller, Outage::GiveUp, |state| state.record.has_ended().then_some(())).await
        };
        let limit = if purge { timing::LISTING } else { timing::RELEASE };
        let outcome = tokio::time::timeout(limit, confirmed)
            .await
            .unwrap_or_else(|_| Err(Error::no_answer("Slurm has not let go yet")));
        let record = self.record();
        let (name, site) = (&self.name, &record.placement.site);
        match outcome {
            Ok(()) if stop => caller.note(format!(
                "Stopped {name}. `tow start {name}` gets new nodes with the same files."
            )),
            Ok(()) => caller
                .note(format!("Released {name}. Its files stay in {site}:{}", record.workdir())),
            Err(error) if purge => {
                self.update(|state| {
                    state.end("it was forgotten with --purge".into(), Vec::new(), timing::now())
                })?;
                self.wake.notify_one();
                caller.warn(format!(
                    "{name} is forgotten, but may still hold nodes ({}); on {site}, run: scancel --name={}",
                    error.summary(),
                    record.tag()
                ));
            }
            Err(error) => {
                return Err(Error::no_answer(format!("{name} may still hold its nodes")).details([error.summary()]).hint(format!(
                    "the daemon releases them as soon as it can; `tow status` shows when. `tow down --purge {name}` forgets it instead"
                )));
            }
        }
        Ok(())
    }
}
