//! The manual agrees with the code.

use unisono::internal::{SETTINGS, Tuning};

fn page() -> String {
    std::fs::read_to_string(unisono_testkit::repository().join("docs/settings.md")).unwrap()
}

#[test]
fn the_table_of_settings() {
    let rows = SETTINGS
        .iter()
        .map(|row| format!("| `{}` | {} | {} | {} |", row.name, row.values, row.default, row.meaning));
    assert_eq!(
        page().lines().filter(|line| line.starts_with("| `UNISONO_")).collect::<Vec<_>>(),
        rows.collect::<Vec<_>>()
    );
}

#[test]
fn the_sample_tuning_file() {
    let (page, file) = (page(), tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&file, page.split_once("```toml\n").unwrap().1.split_once("```").unwrap().0).unwrap();
    assert_eq!(Tuning::load(file.path()).unwrap().rules.len(), 2);
}
