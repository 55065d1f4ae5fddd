-- A migration: how many runs of each launch are alike in these columns. See counts.rs.
CREATE TABLE run_counts (launch INTEGER, site TEXT, sites_file TEXT, kind INTEGER, state TEXT, done INTEGER,
    held INTEGER, cancel INTEGER, runs INTEGER NOT NULL,
    PRIMARY KEY (launch, site, sites_file, kind, state, done, held, cancel)) WITHOUT ROWID;
CREATE INDEX unfinished_counts ON run_counts (site) WHERE done = 0;
CREATE VIEW counted_runs AS SELECT launch AS job, * FROM run_counts;
INSERT INTO run_counts SELECT launch, site, sites_file, kind, state, done, held, cancel, count(*) FROM runs
    GROUP BY launch, site, sites_file, kind, state, done, held, cancel;

CREATE TRIGGER count_new_run AFTER INSERT ON runs BEGIN
    INSERT INTO run_counts (launch, site, sites_file, kind, state, done, held, cancel, runs)
        VALUES (new.launch, new.site, new.sites_file, new.kind, new.state, new.done, new.held, new.cancel, 1)
        ON CONFLICT DO UPDATE SET runs = runs + 1;
END;

CREATE TRIGGER count_changed_run AFTER UPDATE ON runs
WHEN (old.launch, old.site, old.sites_file, old.kind, old.state, old.done, old.held, old.cancel)
    != (new.launch, new.site, new.sites_file, new.kind, new.state, new.done, new.held, new.cancel)
BEGIN
    INSERT INTO run_counts (launch, site, sites_file, kind, state, done, held, cancel, runs)
        VALUES (new.launch, new.site, new.sites_file, new.kind, new.state, new.done, new.held, new.cancel, 1)
        ON CONFLICT DO UPDATE SET runs = runs + 1;
    UPDATE run_counts SET runs = runs - 1 WHERE (launch, site, sites_file, kind, state, done, held, cancel)
        = (old.launch, old.site, old.sites_file, old.kind, old.state, old.done, old.held, old.cancel);
    DELETE FROM run_counts WHERE launch = old.launch AND runs = 0;
END;

CREATE TRIGGER count_removed_run AFTER DELETE ON runs BEGIN
    UPDATE run_counts SET runs = runs - 1 WHERE (launch, site, sites_file, kind, state, done, held, cancel)
        = (old.launch, old.site, old.sites_file, old.kind, old.state, old.done, old.held, old.cancel);
    DELETE FROM run_counts WHERE launch = old.launch AND runs = 0;
END;
