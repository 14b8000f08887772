use super::Effect::*;
use super::*;

fn of(sql: impl AsRef<[u8]>) -> Statement {
    classify(sql.as_ref(), "db")
}

fn ddl(names: &[&str], effect: Effect) -> Statement {
    let table = |name: &str| name.split_once('.').map_or(TableName::new("db", name), |(db, t)| TableName::new(db, t));
    let tables = names.iter().map(|name| (table(name), effect)).collect();
    Statement::Ddl { tables, opens_transaction: false, adds_cascade: false, drops_constraint: false }
}

#[test]
fn changes_of_foreign_keys_are_noticed() {
    for (sql, expected) in [
        ("ALTER TABLE t ADD FOREIGN KEY (p) REFERENCES p (id) ON DELETE CASCADE", (true, false)),
        ("CREATE TABLE t (p INT, FOREIGN KEY (p) REFERENCES p (id) on /* ! */ update set null)", (true, false)),
        ("ALTER TABLE t DROP CONSTRAINT k, ADD p INT REFERENCES p (id) ON DELETE SET DEFAULT", (true, true)),
        ("ALTER TABLE t DROP FOREIGN KEY k", (false, true)),
        ("ALTER TABLE t ADD FOREIGN KEY (p) REFERENCES p (id) ON DELETE RESTRICT", (false, false)),
        ("ALTER TABLE t ADD at TIMESTAMP ON UPDATE NOW() COMMENT 'ON DELETE CASCADE'", (false, false)),
    ] {
        let Statement::Ddl { adds_cascade, drops_constraint, .. } = of(sql) else { panic!("{sql}") };
        assert_eq!((adds_cascade, drops_constraint), expected, "{sql}");
    }
}

fn assert_alters(effect: Effect, clauses: &[&str]) {
    for clause in clauses {
        let Statement::Ddl { tables, .. } = of(format!("ALTER TABLE t {clause}")) else { panic!("{clause}") };
        assert_eq!(tables, [(TableName::new("db", "t"), effect)], "{clause}");
    }
}

fn write(sql: impl AsRef<[u8]>) -> Mentions {
    match of(sql) {
        Statement::Write(mentions) => mentions,
        other => panic!("{other:?} is not a write"),
    }
}

fn assert_unknown_and_names(sql: impl AsRef<[u8]>, table: &str) {
    let statement = of(sql);
    assert!(
        matches!(&statement, Statement::Unknown(names) if names.table(&TableName::new("db", table))),
        "{statement:?}"
    );
}

#[test]
fn transaction_control() {
    let id = || "X'6162',X'',1".to_owned();
    for (sql, expected) in [
        ("BEGIN", Statement::Begin),
        ("start transaction", Statement::Begin),
        ("COMMIT /* xid=7 */", Statement::Commit),
        ("ROLLBACK", Statement::Rollback),
        ("SAVEPOINT `to`", Statement::Savepoint),
        ("ROLLBACK TO `a`", Statement::RollbackToSavepoint),
        ("XA START X'6162',X'',1", Statement::XaStart(id())),
        ("XA END 'ab'", Statement::XaEnd(id())),
        ("XA COMMIT 0x6162,''", Statement::XaCommit(id())),
        ("XA ROLLBACK X'AB',X'cd',7", Statement::XaRollback(xid(&[0xab], &[0xcd], 7))),
        ("XA COMMIT X'6162',X'',1 ONE PHASE", Statement::Commit),
    ] {
        assert_eq!(of(sql), expected, "{sql}");
    }
}

#[test]
fn harmless_statements() {
    for sql in [
        "GRANT SELECT ON db.t TO 'a'@'%'",
        "CREATE USER 'a'@'%' IDENTIFIED WITH 'caching_sha2_password' AS '$A$005$\\'\u{1}'",
        "CREATE DEFINER=`root`@`localhost` TRIGGER x AFTER INSERT ON t FOR EACH ROW BEGIN DELETE FROM t; END",
        "/*!50003 CREATE*/ /*!50017 DEFINER=root@localhost*/ /*!50003 TRIGGER x BEFORE UPDATE ON t SET @a='*/' */",
        "CREATE OR REPLACE ALGORITHM=UNDEFINED VIEW v AS SELECT * FROM t",
        "DROP /*!40005 TEMPORARY */ TABLE IF EXISTS `t`",
        "CREATE TEMPORARY TABLE t (a INT)",
        "CREATE DATABASE IF NOT EXISTS db",
        "ANALYZE TABLE t UPDATE HISTOGRAM ON a",
        "OPTIMIZE TABLE t",
        "RENAME USER a TO b",
        "# Dummy event",
    ] {
        assert_eq!(of(sql), Statement::Harmless, "{sql}");
    }
}

#[test]
fn alters_that_keep_columns() {
    assert_alters(
        KeepsColumns,
        &[
            "ADD INDEX i (a, b), DROP KEY j, ALGORITHM=INPLACE, LOCK=NONE",
            "ADD CONSTRAINT f FOREIGN KEY (a) REFERENCES parent (id) ON DELETE CASCADE",
            "RENAME INDEX a TO b",
            "COMMENT 'DROP COLUMN a, it\\'s' AUTO_INCREMENT=5 ENGINE=InnoDB",
            "COMMENT = \"x\", DEFAULT CHARACTER SET = utf8mb4 COLLATE utf8mb4_bin",
            "ALTER COLUMN a SET DEFAULT 1, ALTER b DROP DEFAULT, ALTER INDEX i INVISIBLE",
            "NOWAIT FORCE;",
            "ADD PARTITION (PARTITION p3 VALUES IN (3))",
            "REORGANIZE PARTITION a, b INTO (PARTITION c VALUES LESS THAN MAXVALUE)",
            "/*!50100 PARTITION BY HASH (id) PARTITIONS 4 */",
            "DISABLE KEYS -- , DROP a",
            "FORCE # , DROP a",
        ],
    );
    assert_eq!(of("CREATE UNIQUE INDEX i USING BTREE ON o.t (a)"), ddl(&["o.t"], KeepsColumns));
    assert_eq!(of("DROP INDEX `on` ON t"), ddl(&["t"], KeepsColumns));
}

#[test]
fn alters_that_redefine_columns() {
    assert_alters(
        RedefinesColumns,
        &[
            "MODIFY a DECIMAL(20,2) COMMENT 'after', ADD INDEX (a)",
            "MODIFY COLUMN first ENUM('a','b')",
            "CHANGE a `a` INT",
            "ALTER a SET INVISIBLE",
        ],
    );
}

#[test]
fn alters_that_rewrite_or_empty() {
    assert_alters(
        Rewrites,
        &[
            "ADD INDEX (a), ADD b INT",
            "ADD `index` INT",
            "ADD vector INT",
            "DROP a",
            "MODIFY a INT AFTER b",
            "MODIFY a INT AS (b + 2) STORED",
            "CHANGE a A INT",
            "RENAME COLUMN a TO b",
            "DROP PRIMARY KEY",
            "DROP INDEX `PRIMARY`",
            "ADD CONSTRAINT pk PRIMARY KEY (a)",
            "COMMENT 'x' ENGINE=BLACKHOLE",
            "CONVERT TO CHARACTER SET latin1",
            "IMPORT TABLESPACE",
            "REORGANIZE PARTITION a INTO (PARTITION a VALUES IN (1))",
            "FORCE /*M!100100 , DROP a */",
            "COMMENT 'a\\', DROP b, COMMENT 'c'",
            "COMMENT 'a\\', DROP b -- '",
            "SOMETHING NEW",
        ],
    );
    assert_alters(Empties, &["DROP PARTITION a, b", "ALGORITHM=INPLACE, TRUNCATE PARTITION ALL"]);
    assert_eq!(of("ALTER IGNORE TABLE t ADD UNIQUE (a)"), ddl(&["t"], Rewrites));
    assert_eq!(of("truncate o.t"), ddl(&["o.t"], Empties));
}

#[test]
fn every_affected_table_is_named() {
    for (sql, names) in [
        ("RENAME TABLE t TO _t_del, _t_gho TO t", ["t", "_t_del", "_t_gho"].as_slice()),
        ("ALTER TABLE o.a ADD INDEX (x), RENAME TO b", &["o.a", "b"]),
        ("ALTER TABLE a EXCHANGE PARTITION p WITH TABLE o.b WITHOUT VALIDATION", &["a", "o.b"]),
        ("ALTER TABLE a CONVERT PARTITION p TO TABLE b", &["a", "b"]),
        ("ALTER TABLE a CONVERT TABLE b TO PARTITION p VALUES LESS THAN (5)", &["a", "b"]),
        ("DROP TABLE IF EXISTS `a``b`,\"o\" . \"c d\" /* generated by server */", &["a`b", "o.c d"]),
        ("DROP TABLE 2026_a, o.1e5x, $a, ตาราง, o._x, o.b", &["2026_a", "o.1e5x", "$a", "ตาราง", "o._x", "o.b"]),
        ("CREATE TABLE a LIKE b", &["a"]),
        ("create table`a`(x INT REFERENCES b (id))", &["a"]),
        ("SET STATEMENT max_statement_time=60, sql_mode='FOR' FOR CREATE OR REPLACE TABLE a (x INT)", &["a"]),
        ("DROP /*M! TEMPORARY */ TABLE a", &["a"]),
        ("DROP INDEX `PRIMARY` ON a", &["a"]),
        ("REPAIR TABLE a, b QUICK", &["a", "b"]),
    ] {
        assert_eq!(of(sql), ddl(names, Rewrites), "{sql}");
    }
    assert!(matches!(
        of("CREATE TABLE `a` (`x` int) START TRANSACTION"),
        Statement::Ddl { opens_transaction: true, .. }
    ));
    assert_eq!(of("DROP SCHEMA IF EXISTS `o`"), Statement::DropDatabase("o".into()));
    assert_eq!(of("CREATE OR REPLACE DATABASE o"), Statement::DropDatabase("o".into()));
}

#[test]
fn writes_mention_names_but_not_strings_or_comments() {
    let mentions = write("/* db.c */ UPDATE `T` JOIN O /**/ . u SET a = 'x.s', t_2 = 1");
    let names = |database, table| mentions.table(&TableName::new(database, table));
    assert!(names("db", "t") && names("o", "U"));
    assert!(!names("db", "c") && !names("db", "s") && !names("x", "t") && !names("db", "t_"));
    assert!(mentions.database("DB") && mentions.database("o") && !mentions.database("x") && !mentions.database("u"));
    assert!(write("SELECT `o`.`f`(1)").database("o"));
    assert!(write("ANALYZE FORMAT=JSON DELETE FROM o.t").database("o"));
    assert!(write("UPDATE a SET x = 'a\\', y = (SELECT 1 FROM o.t) -- '").database("o"));
    assert!(!format!("{:?}", write("INSERT INTO t VALUES (\"private\")")).contains("private"));
}

#[test]
fn other_charsets() {
    assert_eq!(of(b"ALTER TABLE t COMMENT 'caf\xe9'"), ddl(&["t"], KeepsColumns));
    assert_unknown_and_names(b"TRUNCATE caf\xe9", "café");
    assert_unknown_and_names(b"ALTER TABLE t COMMENT '\x95\\', DROP a, COMMENT 'it\\'s'", "t");
    assert!(!write(b"INSERT INTO u VALUES ('\xff')").table(&TableName::new("db", "café")));
}

#[test]
fn what_is_not_understood_is_unknown() {
    for sql in
        ["FROBNICATE t", "BEGIN NOT ATOMIC DELETE FROM t; END", "TRUNCATE u; TRUNCATE t", "ALTER TABLE t COMMENT '"]
    {
        assert_unknown_and_names(sql, "t");
    }
}

#[test]
fn names_are_found_at_the_end_of_a_huge_statement() {
    let padding = "(1,'a'),".repeat(200_000);
    let mentions = write(format!("INSERT INTO u VALUES {padding}((SELECT 1 FROM `o`.`t`))"));
    assert!(mentions.table(&TableName::new("o", "t")) && !mentions.table(&TableName::new("db", "v")));
    assert_unknown_and_names(format!("/* {padding} */ TRUNCATE t"), "t");
    assert_unknown_and_names(format!("ALTER TABLE t {}DROP a", "FORCE, ".repeat(50_000)), "t");
    assert_unknown_and_names(format!("{} t", "/*!(".repeat(30_000)), "t");
}

#[test]
fn a_dropped_column_is_never_mild_whatever_follows() {
    let pieces: Vec<&[u8]> =
        b"' \" ` \\ ( ) , . ; /* */ /*! /*M! # -- \xff \n FORCE RENAME 1e 0x @ t".split(|b| *b == b' ').collect();
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..5000 {
        let mut sql = b"ALTER TABLE t DROP a, ".to_vec();
        (0..random.usize(..12)).for_each(|_| sql.extend(pieces[random.usize(..pieces.len())]));
        match of(&sql) {
            Statement::Ddl { tables, .. } => assert_eq!(tables[0], (TableName::new("db", "t"), Rewrites)),
            _ => assert_unknown_and_names(&sql, "t"),
        }
    }
}
