//! The file `notify` of a launch's directory, which `sh/notify.sh` reads.

use crate::base::shell::{assign, join, quote};
use crate::model::notify::{Notify, curl_line};

pub const FILE: &str = "notify";
/// Defines `mail_news`.
pub const MAIL: &str = part!("mail");

/// A launch, as its notices speak of it.
pub struct Notified<'a> {
    pub name: &'a str,
    /// The id of its first job, how many it has, and how many tasks each.
    pub first: u32,
    pub jobs: u32,
    pub tasks: u32,
}

impl Notified<'_> {
    /// "train (jobs 7-56)".
    pub fn title(&self) -> String {
        let name = String::from_iter(self.name.chars().take(100));
        match self.jobs {
            1 => format!("{name} (job {})", self.first),
            jobs => format!("{name} (jobs {}-{})", self.first, self.first + jobs - 1),
        }
    }

    /// Commands that write the file, with builtins alone. The time in it is the site's own.
    /// `options` are what sbatch is given for the launch.
    pub fn write(&self, to: &Notify, options: &[String]) -> String {
        let Self { first, jobs, tasks, .. } = self;
        let url = if let Notify::Webhook(url) = to { curl_line("url", url) } else { String::new() };
        let json = serde_json::json!(self.title()).to_string();
        let text = [
            format!("notify_first={first} notify_jobs={jobs} notify_runs={}\n", jobs * tasks),
            assign("notify_title", &self.title()),
            assign("notify_json_title", &json[1..json.len() - 1]),
            assign("notify_mail", to.address().unwrap_or_default()),
            assign("notify_url", &url),
            format!("notify_options=({})\n", join(options)),
        ]
        .concat();
        format!("printf '%snotify_since=%(%s)T\\n' {} -1 >{FILE} || exit\n", quote(&text))
    }
}
