//! What all work shares.

use crate::claims::Claims;
use crate::paths::Paths;
use crate::site::Sites;
use crate::store::Store;

pub struct Services {
    pub paths: Paths,
    pub store: Store,
    pub sites: Sites,
    pub claims: Claims,
}
