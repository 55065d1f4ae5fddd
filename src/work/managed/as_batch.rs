//! A run as the batch job that carries it.

use crate::model::slurm::job::{SlurmJob, SlurmState};
use crate::site::cluster::{Purpose, Submission};
use crate::store::RunRecord;
use crate::work::batch::{Job, Listing, State, Wish};

impl RunRecord {
    /// `None` while the daemon holds it back.
    pub(super) fn batch_job(&self, wish: Wish) -> Option<Job> {
        let slot = self.slot.as_ref()?;
        let submission = Submission {
            tag: slot.tag.clone(),
            dir: self.launch_dir.clone(),
            purpose: Purpose::Managed,
        };
        Some(Job {
            index: slot.index,
            key: self.key(),
            begins_later: self.begins_later,
            relaunches: self.releases,
            ..Job::new(submission, slot.id.clone(), wish)
        })
    }

    /// Takes over what is stored of it.
    pub(super) fn learn_from(&mut self, job: &Job) {
        self.releases = job.relaunches;
        self.slot.take_if(|_| job.state == State::Intended);
        self.slot.iter_mut().for_each(|slot| slot.id.clone_from(&job.id));
    }

    pub(super) fn note_place(&mut self, listed: &SlurmJob) {
        self.partition.clone_from(&listed.partition);
        // While a job is ending, Slurm lists only the nodes that it still has.
        if listed.state != SlurmState::Leaving {
            self.node_list.clone_from(&listed.node_list);
        }
    }

    pub(super) fn listed_in<'a>(&self, listing: &'a Listing) -> Option<&'a SlurmJob> {
        let slot = self.slot.as_ref()?;
        listing.member(&slot.tag, slot.index)
    }

    /// Slurm's reason, if it is queued.
    pub(super) fn queued_for<'a>(&self, listing: &'a Listing) -> Option<&'a str> {
        self.listed_in(listing)?.state.queued_for()
    }
}
