"""Iris, from the full tree to the one that cross-validation keeps."""

from sklearn.datasets import load_iris
from sklearn.model_selection import train_test_split

from jaxcart import DecisionTreeClassifier, DecisionTreeClassifierCV


def main() -> None:
    X, y = load_iris(return_X_y=True)
    X_train, X_test, y_train, y_test = train_test_split(X, y, stratify=y, random_state=42)

    full = DecisionTreeClassifier().fit(X_train, y_train)
    search = DecisionTreeClassifierCV(cv=5).fit(X_train, y_train)
    print(f"The full tree has depth {full.get_depth()} and {full.tree_.node_count} nodes.\n")

    print("   alpha  scored at  nodes  train     CV   test")
    for alpha, cv_alpha, fold_scores in zip(
        search.ccp_alphas_, search.cv_alphas_, search.cv_scores_
    ):
        pruned = full.prune(ccp_alpha=alpha)  # no refit
        print(
            f"{alpha:8.5f} {cv_alpha:10.5f} {pruned.tree_.node_count:6} "
            f"{pruned.score(X_train, y_train):6.3f} {fold_scores.mean():6.3f} "
            f"{pruned.score(X_test, y_test):6.3f}"
            + ("  <- chosen" if alpha == search.ccp_alpha_ else "")
        )

    print()
    for name, model in [
        ("Cross-validation", search),
        ("A chi-square test at 0.01", full.prune(chi2_alpha=0.01)),
    ]:
        accuracy = model.score(X_test, y_test)
        print(f"{name} keeps {model.tree_.node_count} nodes: test accuracy {accuracy:.3f}.")


if __name__ == "__main__":
    main()
