//! What the login node fetches by itself, since compute nodes often have no way out.

use super::scan::Git;
use super::{Sources, Synced, Target};
use crate::base::caller::Caller;
use crate::base::error::{Error, Result};
use crate::base::shell::{export, quote};
use crate::base::{shell, text, timing};
use crate::model::task::{Assignment, Destination, Task};
use crate::site::Site;

/// The task's variables that a copying tool may need.
const TOOL_VARIABLES: [&str; 4] = ["AWS_", "RCLONE_", "GOOGLE_", "CLOUDSDK_"];

pub async fn check_tools(sources: &Sources, site: &Site, caller: &Caller) -> Result<()> {
    if sources.buckets.is_empty() {
        return Ok(());
    }
    let urls = shell::join(sources.buckets.iter().map(|(_, url)| url));
    let script = format!(
        "{}for url in {urls}; do choose_tool \"$url\" || exit; done",
        include_str!("bucket.sh")
    );
    let failure = || {
        Error::new(format!("{} has no tool to copy a file mount with", site.name))
            .hint("put one on your PATH on the login node and give it credentials there; Towline uploads none")
    };
    site.run(caller, &script).await?.or(failure).map(drop)
}

pub async fn copy(
    url: &str,
    destination: &Destination,
    task: &Task,
    target: &Target<'_>,
    caller: &Caller,
) -> Result<()> {
    let shown = task.variables.mask(url);
    caller.waiting(format!("Copying {shown} on the login node"));
    let variables = task.variables.plain().chain(task.variables.secrets());
    let variables = variables.filter(|(name, value)| {
        !value.is_empty() && TOOL_VARIABLES.iter().any(|p| name.starts_with(p))
    });
    let script = format!(
        "{}{}{} && copy {}",
        include_str!("bucket.sh"),
        variables.map(|(name, value)| export(name, value)).collect::<String>(),
        Target::make_directory(target.dir),
        shell::join([url, &format!("{}/{}", target.dir, target.locate(destination).0)]),
    );
    let mut output = target.site.pool.run_once(caller, &script, timing::TRANSFER).await?;
    output.stderr = task.variables.mask(&output.stderr);
    output.or(|| {
        Error::new(format!("cannot copy {shown} on {}", target.site.name))
            .hint("check the URL, and the credentials that the tool has on the login node")
    })?;
    caller.waiting("");
    caller.note(format!("Copied {shown}."));
    Ok(())
}

pub async fn clone(
    git: &Git,
    target: &Target<'_>,
    caller: &Caller,
    synced: &mut Synced,
) -> Result<()> {
    let (url, credentials) = text::split_credentials(&git.url);
    caller.waiting(format!("Cloning {url} on the login node"));
    let mut script = include_str!("git.sh").to_string();
    // A token is handed over in the environment, so that it reaches no command line or .git/config.
    if let Some(credentials) =
        credentials.or(caller.origin.var("GIT_TOKEN")).filter(|_| url.starts_with("http"))
    {
        let (user, password) =
            credentials.split_once(':').unwrap_or(("x-access-token", credentials));
        let origin = url.splitn(4, '/').take(3).collect::<Vec<_>>().join("/");
        script.extend(
            [("USER", user), ("PASSWORD", password), ("ORIGIN", &origin)]
                .map(|(k, v)| export(&format!("TOW_GIT_{k}"), v)),
        );
    }
    script += &format!(
        "{} && cd {}/home/sky_workdir && clone {}",
        Target::make_directory(target.dir),
        quote(target.dir),
        shell::join([&url, git.reference.as_deref().unwrap_or_default()])
    );
    let output = target.site.pool.run_once(caller, &script, timing::TRANSFER).await?;
    if output.has("kept") {
        caller.warn(format!(
            "a job had committed on no branch; that is kept as the branch {}",
            output.text("kept").trim()
        ));
    }
    let in_the_way = output.stderr.contains("would be overwritten");
    let output = output.or(|| {
        if in_the_way {
            return Error::new("the new commit would write over what a job changed")
                .hint("commit or `git stash` it with `tow exec`, or launch under another name");
        }
        Error::new(format!("cannot clone {url} on {}", target.site.name)).hint(
            "check `url` and `ref`. The login node needs its own access, or GIT_TOKEN set here for https; \
             no key is uploaded. Or clone it on this computer and pass --workdir",
        )
    })?;
    let result = output.text("result");
    let [kind, name, commit] = result.split_whitespace().collect::<Vec<_>>()[..] else {
        return Err(Error::new(format!("git gave no commit for {url}")).quoting(&output.stderr));
    };
    let chosen = match kind {
        "branch" => ("GIT_BRANCH", name),
        "tag" => ("GIT_TAG", name),
        _ => ("GIT_COMMIT_HASH", commit),
    };
    let assign = |(name, value): (&str, &str)| Assignment {
        name: name.into(),
        value: value.into(),
        secret: false,
    };
    synced.variables = [("GIT_URL", url.as_str()), chosen].map(assign).into();
    synced.git_commit = Some(commit.into());
    caller.waiting("");
    caller.note(format!("Cloned {url} at {name}."));
    Ok(())
}
