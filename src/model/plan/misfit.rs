//! Why a request cannot run somewhere, and what would.

use indexmap::IndexSet;

use crate::base::error::Error;
use crate::base::text;
use crate::model::task::Task;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Misfit {
    pub place: String,
    pub why: String,
    /// The place is closed for now, and has what the task needs.
    pub may_pass: bool,
    /// A change that would fit, and how near the request came: the nearest gives the hint.
    instead: Option<(u8, String)>,
}

impl Misfit {
    pub fn new(place: &str, why: impl Into<String>) -> Self {
        Self { place: place.into(), why: why.into(), may_pass: false, instead: None }
    }

    /// A placement that fitted, but that sbatch would not take.
    pub fn refused(place: &str, error: &Error) -> Self {
        let instead = error.hint.clone().map(|hint| (5, hint));
        Self { instead, ..Self::new(place, error.summary()) }
    }

    /// A site that could not be asked.
    pub fn unheard(site: &str, error: &Error) -> Self {
        Self {
            instead: Some((3, format!("`tow check {site}` gives the fix"))),
            ..Self::new(site, error.summary())
        }
    }

    /// Why, and what would do, on one line.
    pub fn with_hint(&self) -> String {
        self.instead.iter().fold(self.why.clone(), |why, (_, instead)| format!("{why}; {instead}"))
    }

    pub(super) fn for_now(self) -> Self {
        Self { may_pass: true, ..self }
    }

    pub fn or(self, instead: impl Into<String>) -> Self {
        Self { instead: Some((1, instead.into())), ..self }
    }

    /// Like `or`, where the GPU may be there under another name.
    pub(super) fn perhaps(self, instead: impl Into<String>) -> Self {
        Self { instead: Some((2, instead.into())), ..self }
    }

    /// Like `or`, where the right hardware was found and only an amount is wrong.
    pub(super) fn nearly(self, instead: impl Into<String>) -> Self {
        Self { instead: Some((4, instead.into())), ..self }
    }
}

pub fn nothing_fits(task: &Task, misfits: &[Misfit]) -> Error {
    let wanted = task.alternatives.iter().map(|r| {
        let parts = [
            r.gpu.as_ref().map(ToString::to_string),
            r.cpus.map(|cpus| format!("{cpus} CPUs")),
            r.memory.map(|memory| format!("{memory} GiB")),
        ];
        let parts: Vec<_> = parts.into_iter().flatten().collect();
        if parts.is_empty() { "this task".into() } else { parts.join(" with ") }
    });
    let wanted = Vec::from_iter(wanted.collect::<IndexSet<String>>()).join(" or ");
    let width = misfits.iter().map(|misfit| misfit.place.len()).max().unwrap_or(0);
    let lines: IndexSet<_> =
        misfits.iter().map(|m| format!("{:width$}  {}", m.place, m.why)).collect();
    let nearest = misfits
        .iter()
        .rev()
        .filter_map(|misfit| misfit.instead.as_ref())
        .max_by_key(|(near, _)| near);
    Error::new(format!("no site can run {wanted} on {}", text::count(task.nodes(), "node")))
        .details(lines)
        .hint(nearest.map_or("`tow gpus list -v` shows what each partition has", |(_, hint)| hint))
}
