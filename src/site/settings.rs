//! The settings files on this computer.

use std::path::Path;

use crate::base::caller::{Caller, Origin};
use crate::base::error::Result;
use crate::base::paths;
use crate::base::paths::Paths;
use crate::model::settings;
use crate::model::settings::Settings;

/// Read anew for each command.
pub fn read_settings(paths: &Paths, caller: &Caller) -> Result<Settings> {
    let origin: &Origin = &caller.origin;
    let file = |variable, default| match origin.var(variable) {
        Some(path) => (origin.resolve(path), true),
        None => (origin.resolve(default), false),
    };
    let files = [
        file("SKYPILOT_GLOBAL_CONFIG", "~/.sky/config.yaml"),
        (paths.settings(), false),
        file("SKYPILOT_PROJECT_CONFIG", ".sky.yaml"),
    ];
    let (mut settings, mut notices) = (Settings::default(), Vec::new());
    for (path, required) in files {
        let text =
            if required { Some(paths::require_text(&path)?) } else { paths::read_text(&path)? };
        let name = path
            .strip_prefix(&origin.home)
            .map_or(path.clone(), |below| Path::new("~").join(below));
        let layer =
            text.map(|text| settings::from_file(&name.display().to_string(), &text, &mut notices));
        settings.files.extend(
            layer
                .transpose()
                .map_err(|error| error.hint("docs/reference/settings.md lists every setting"))?,
        );
    }
    caller.warn_all(notices);
    Ok(settings)
}
