//! Requests about named stores. In each, empty `sites` means all.

requests! {
    /// Lists the stores.
    pub struct StorageList {
        #[serde(default)] pub sites: Vec<String>,
    }

    /// Deletes stores for good, unless a job mounts them. Takes `names` or `all`.
    pub struct StorageDelete {
        /// Names or globs.
        #[serde(default)] pub names: Vec<String>,
        #[serde(default)] pub all: bool,
        #[serde(default)] pub sites: Vec<String>,
    }

    /// Fetches a store's files into a local directory, and gives its path.
    pub struct StorageGather {
        /// `NAME` or `NAME/PATH`.
        pub remote: String,
        pub local: String,
        #[serde(default)] pub sites: Vec<String>,
    }
}

replies! {
    pub struct StoreView {
        pub name: String,
        pub site: String,
        pub path: String,
        pub bytes: u64,
        /// The time of its newest file.
        pub changed_at: Option<i64>,
    }
}
