//! `down` and `stop`: give the nodes back, and keep the files.

use std::sync::Arc;

use futures_util::future::join_all;

use super::handle::Outage;
use super::{Allocation, Allocations};
use crate::api::Down;
use crate::base::caller::Caller;
use crate::base::error::{Error, Result};
use crate::base::{text, timing};
use crate::store::AllocationRecord;

impl Allocations {
    pub async fn down(&self, mut request: Down, caller: &Caller) -> Result<()> {
        request.names.extend(request.name.take());
        crate::api::exactly_one("allocations to end", &[request.all, !request.names.is_empty()])?;
        let mut chosen = self.select_or_all(&request.names)?;
        chosen.retain(|a| {
            !request.sandbox || a.record().sites_file == self.services.paths.sandbox_sites()
        });
        if chosen.is_empty() && !request.sandbox {
            caller.note("There are no allocations.");
        }
        for allocation in chosen.extract_if(.., |allocation| allocation.record().is_done()) {
            caller.note(format!("{} is already released.", allocation.name));
        }
        if request.stop {
            let stopped =
                join_all(chosen.iter().map(|own| self.is_surely_stopped(own, caller))).await;
            let mut stopped = stopped.into_iter();
            for allocation in chosen.extract_if(.., |_| stopped.next() == Some(true)) {
                caller.note(format!("{} is already stopped.", allocation.name));
            }
        }
        if chosen.is_empty() {
            return Ok(());
        }
        let unfinished: usize = chosen.iter().map(|a| a.state().unfinished_jobs().count()).sum();
        let ending = if unfinished > 0 {
            format!(", ending {}", text::count(unfinished, "job"))
        } else {
            String::new()
        };
        let names = text::list(chosen.iter().map(|allocation| &allocation.name));
        let verb = if request.stop { "Stop" } else { "Release" };
        caller.confirm(format!("{verb} {names}{ending}?")).await?;

        let release = async |name: &str| {
            // Without the turn, so that a purge need not wait for it.
            let before = self.current(name);
            if let Some(allocation) = before.as_ref().filter(|_| !request.purge) {
                allocation.wind_up(request.stop, caller).await?;
            }
            let _turn = self.take_turn(name).await;
            // A launch may have given the name new nodes while we waited, or the runner have released it.
            let Some(allocation) = self.current(name) else {
                before.inspect(|own| caller.note(released(&own.record())));
                return Ok(());
            };
            let race = allocation.state().race().map(String::from);
            if let Some(id) = race {
                allocation.request_release(request.stop, caller).await;
                // Unless a site has just won.
                if allocation.record().has_ended() {
                    caller.note(format!("{name} has left its race."));
                    return self.services.await_end_of_race(&id, caller).await;
                }
            }
            self.release(allocation, &request, caller).await
        };
        let outcomes = join_all(chosen.iter().map(|allocation| release(&allocation.name))).await;
        let mut failures: Vec<Error> = outcomes.into_iter().filter_map(Result::err).collect();
        let _ = self.publish_hosts(caller, false);
        let last = failures.pop();
        caller.warn_all(failures.iter().map(Error::summary));
        last.map_or(Ok(()), Err)
    }

    /// False also if its site cannot tell, which `release` then reports.
    async fn is_surely_stopped(&self, allocation: &Arc<Allocation>, caller: &Caller) -> bool {
        if allocation.state().is_live() {
            return false;
        }
        let _turn = self.take_turn(&allocation.name).await;
        let Some(current) = self.current(&allocation.name) else { return true };
        self.settle(current, caller).await.is_ok_and(|now| now.record().has_ended())
    }

    /// Needs the name's turn.
    async fn release(
        &self,
        mut allocation: Arc<Allocation>,
        request: &Down,
        caller: &Caller,
    ) -> Result<()> {
        let Down { purge, stop, .. } = *request;
        let slow = format!(
            "{}: waiting for Slurm to let go of the nodes; the release goes on after Ctrl-C",
            allocation.name
        );
        let confirmed = async {
            loop {
                // While its link is open, no other computer can have started it again.
                let was_live = allocation.state().link().is_some();
                if allocation.state().is_live() {
                    allocation.request_release(stop, caller).await;
                    allocation.reach(caller).await?;
                    allocation
                        .until(caller, Outage::GiveUp, |state| {
                            state.record.has_ended().then_some(())
                        })
                        .await?;
                }
                let later = if was_live {
                    None
                } else {
                    self.started_elsewhere(&allocation, !stop, caller).await?
                };
                let Some(later) = later else { return Ok(()) };
                allocation = later;
            }
        };
        let limit = if purge { timing::LISTING } else { timing::RELEASE };
        let outcome = caller.explain_wait(
            timing::QUIET_RELEASE,
            slow,
            tokio::time::timeout(limit, confirmed),
        );
        let outcome =
            outcome.await.unwrap_or_else(|_| Err(Error::no_answer("Slurm has not let go yet")));
        let record = allocation.record();
        let (name, site) = (&record.name, &record.placement.site);
        match outcome {
            Ok(()) => {
                allocation.request_release(stop, caller).await;
                caller.note(match stop {
                    true => format!(
                        "Stopped {name}. `tow start {name}` gets new nodes with the same files."
                    ),
                    false => released(&record),
                });
            }
            Err(error) if purge => {
                allocation.request_release(stop, caller).await;
                let why = "it was forgotten with --purge";
                allocation.note(|state, now| state.end(why.into(), Vec::new(), false, now)).await;
                caller.warn(format!(
                    "{name} is forgotten, but may still hold nodes ({}); on {site}, run: scancel --name={}",
                    error.summary(),
                    record.tag()
                ));
            }
            Err(error) if record.has_ended() => {
                // It must stay listed, so that it can be tried again.
                let listed = AllocationRecord { released: false, ..record.clone() };
                self.install(listed, caller, |state, record, _| state.record = record).await?;
                return Err(Error::no_answer(format!(
                    "cannot tell whether another computer has started {name} again"
                ))
                .details([error.summary()])
                .hint(format!("try again; `tow down --purge {name}` forgets it instead")));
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

fn released(record: &AllocationRecord) -> String {
    format!(
        "Released {}. Its files stay in {}:{}",
        record.name,
        record.placement.site,
        record.workdir()
    )
}

impl Allocation {
    /// Stores the intent, which the owner carries out.
    async fn request_release(&self, stop: bool, caller: &Caller) {
        let stored = self.intend(move |state, now| {
            state.release(stop, now);
            Ok(())
        });
        // A full disk here is no reason to keep GPUs there.
        if let Err(error) = stored.await
            && self.note(move |state, now| state.release(stop, now)).await.is_some()
        {
            caller.warn(error.message);
        }
    }
}
