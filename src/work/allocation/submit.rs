//! Puts a job where the runner finds it.

use std::sync::Arc;

use super::handle::Outage;
use super::link::Link;
use super::{Allocation, State};
use crate::base::caller::Caller;
use crate::base::error::{Error, Kind, Result};
use crate::base::paths::{random_hex, user_name};
use crate::base::shell::quote;
use crate::base::timing;
use crate::model::state::JobState;
use crate::model::task::Task;
use crate::script;
use crate::script::layout;
use crate::script::protocol::{Request, tell};
use crate::script::{JobOptions, JobSpec};
use crate::store::{AllocationRecord, JobRecord, found};
use crate::work::files::Synced;

/// The script's status when another computer has taken the job's number.
const NUMBER_TAKEN: i32 = 17;
const TRIES: usize = 5;

pub struct NewJob {
    pub record: JobRecord,
    files: String,
    /// Tells a repeat of this job's script from another job with the same number.
    token: String,
}

impl NewJob {
    /// `None` if the task has nothing to run.
    pub fn new(
        mut task: Task,
        gpus: u32,
        options: JobOptions,
        synced: Synced,
        to: &AllocationRecord,
    ) -> Result<Option<Self>> {
        synced.variables.iter().try_for_each(|variable| task.variables.assign(variable))?;
        let now = jiff::ZonedDateTime::now().strftime("%Y-%m-%d-%H-%M-%S-%6f");
        let user = user_name();
        let mut spec =
            JobSpec::new(&task, &to.name, &to.placement, &user, format!("sky-{now}_{}", to.name));
        (spec.gpus, spec.options, spec.placed) = (gpus, options, synced.placed);
        spec.links = to.links();
        if to.slurm_id.is_some() {
            spec.new_paths = synced.new_paths;
        }
        let record = JobRecord {
            hold: to.hold,
            name: task.name.clone(),
            user,
            nodes: task.nodes(),
            gpus,
            git_commit: synced.git_commit,
            submitted_at: timing::now(),
            points: task.points(),
            keeps_daemons: options.keep_daemons,
            ..JobRecord::default()
        };
        Ok(spec.has_work().then(|| Self {
            record,
            files: script::write_job(&spec, task.variables.secrets()),
            token: random_hex(16),
        }))
    }

    pub fn numbered(mut self, id: u32) -> Self {
        self.record.id = id;
        self
    }

    /// Commands that write it into the directory `$job`. The umask must be 077.
    pub fn write(&self) -> String {
        let record =
            serde_json::json!({"format": script::FORMAT, "token": self.token, "job": self.record});
        let record = quote(&record.to_string()).into_owned();
        format!("{}printf '%s\\n' {record} >\"$job/job.json\" || exit\n", self.files)
    }

    /// Safe to repeat. The rename both claims the number and shows the runner a whole job.
    fn add_to(&self, hold: &layout::Hold) -> String {
        let (id, token) = (self.record.id, &self.token);
        format!(
            "umask 077 && job=.new-{token} && mkdir -p {0}/\"$job\" && cd {0} || exit\n{1}\
             mv -T \"$job\" {id} 2>/dev/null || {{ rm -r --one-file-system \"$job\"; [[ $(<{id}/job.json) == *{token}* ]] || exit {NUMBER_TAKEN}; }}\n",
            quote(&hold.jobs()),
            self.write(),
        )
    }
}

impl Allocation {
    /// Returns the job's number once it will run with nobody connected. `to` is the record by which its files
    /// were sent.
    pub(super) async fn submit(
        &self,
        job: Option<NewJob>,
        to: &AllocationRecord,
        caller: &Caller,
    ) -> Result<Option<u32>> {
        let Some(mut job) = job else { return Ok(None) };
        let (_turn, hold_dir) = (self.job_turn.lock().await, to.hold_dir());
        self.link_unless_queued(&to.tag(), caller).await?;
        loop {
            let (record, tag) = (job.record.clone(), to.tag());
            let id = self
                .intend(move |state, _| state.check_hold(&tag).map(|()| state.add_job(record)))
                .await?;
            job = job.numbered(id);
            let doubt = format!("job {id} may have arrived; `tow queue {}` will tell", self.name);
            let delivered =
                self.deliver(to, &job.add_to(&hold_dir), &[Request::Submit(id)], caller).await;
            let output = delivered.map_err(|error| error.details([doubt]))?;
            if output.status == 0 {
                self.note(move |state, _| state.mark_sent(id)).await;
                return Ok(Some(id));
            }
            self.note(move |state, _| state.jobs.remove(&id)).await;
            if output.status != NUMBER_TAKEN {
                let error = Error::new(format!("cannot write the job to {hold_dir}"));
                output.or(|| error.hint("check your quota there"))?;
            }
        }
    }

    /// Runs a repeatable script in the hold's directory, and has the runner see what it left.
    ///
    /// A queued allocation's runner looks when it starts. One that is running must be told, and
    /// the first can become the second at any moment.
    pub(super) async fn deliver(
        &self,
        to: &AllocationRecord,
        script: &str,
        requests: &[Request],
        caller: &Caller,
    ) -> Result<crate::ssh::transport::Output> {
        let mut tries = 0;
        loop {
            tries += 1;
            let link = self.link_unless_queued(&to.tag(), caller).await?;
            let result = match &link {
                Some(link) => link.call(format!("{script}\n{}", tell(requests))).await,
                None => self.reach(caller).await?.run(caller, script).await,
            };
            match (result, link) {
                (Ok(output), None) if output.status == 0 => {
                    self.refresh(caller).await?;
                    if self.state().is_queued() {
                        return Ok(output);
                    }
                }
                (Err(error), Some(link)) if error.kind == Kind::NoAnswer && tries < TRIES => {
                    let replaced = |state: &State| {
                        (!state.link().is_some_and(|now| now.is_same(&link))).then_some(())
                    };
                    self.until(caller, Outage::GiveUp, replaced).await?;
                }
                (result, _) => return result,
            }
        }
    }
}

/// Repeats what a cut connection may have lost. The runner ignores what it has seen, and fails a
/// job whose files never came.
pub async fn resend_requests(allocation: Arc<Allocation>, link: Link) {
    let _turn = allocation.job_turn.lock().await;
    let request = |job: &JobRecord| match job.state {
        _ if job.cancel_requested => Some(Request::Cancel(job.id)),
        JobState::Init | JobState::Pending => Some(Request::Submit(job.id)),
        _ => None,
    };
    let state = allocation.state();
    let mut requests = Vec::from_iter(state.hold.in_grace.then_some(Request::Ending));
    requests.extend(state.unfinished_jobs().filter_map(request));
    link.tell(&requests).await;
}

/// Fills in what another computer wrote of its job, which the journal has only the states of.
pub async fn describe(allocation: Arc<Allocation>, link: Link, id: u32) -> Option<()> {
    let record = allocation.record();
    let script = format!("cat {}/job.json", quote(&record.hold_dir().job(id)));
    let own = found::job(link.call(script).await.ok()?.bytes(""), &record).ok()?;
    let fill_in = move |state: &mut State, _| {
        let job = state.job_mut(id)?;
        (job.name, job.user, job.git_commit) = (own.name, own.user, own.git_commit);
        (job.nodes, job.gpus, job.points) = (own.nodes, own.gpus, own.points);
        Some(())
    };
    allocation.note(fill_in).await?
}
