"""What a user would write instead, from the libraries' own docs. None of it imports Evenhand."""
